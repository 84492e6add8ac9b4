// Records the node outputs of each open workflow's latest run, including errors and cancellations.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const STORAGE_KEY = "count-token.runs";
// Events that end a run at a node, converted to the format of that node's output.
const TERMINATION_OUTPUTS = {
  execution_interrupted: () => ({ text: ["Cancelled."], status: [null] }),
  execution_error: (detail) => ({ text: [`Error: ${detail.exception_message.trim()}`], status: ["failed"] }),
};
const END_EVENTS = ["execution_success", ...Object.keys(TERMINATION_OUTPUTS)];

const runs = new Map(); // by workflow
const storedRuns = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "{}"); // by workflow path, from before a reload
let startedGraph = null;

const getWorkflowStore = () => app.extensionManager.workflow;

/**
 * `outputs` is keyed by the execution id of the displayed node. Its `parts` are the outputs that were merged into it,
 * and `handledIds` has the `sourceId` of each part whose one-time effects are done. The optional `fields` are:
 * - `promptId` and `isRunning`, once the job has started
 * - `isUnrouted`, while the front end may not know that the next job is this workflow's: until POST /prompt has
 *   answered, and after a reload
 * - `hasMissedEvents`, after a reload or a reconnect
 */
function createRun(graphId, fields) {
  return { graphId, outputs: {}, handledIds: new Set(), ...fields };
}

function getRun(workflow) {
  if (storedRuns[workflow.path]) {
    const { graphId, promptId } = storedRuns[workflow.path];
    const isRunning = Boolean(promptId);
    runs.set(workflow, createRun(graphId, { promptId, isRunning, isUnrouted: true, hasMissedEvents: isRunning }));
    delete storedRuns[workflow.path];
  }
  return runs.get(workflow);
}

/** Returns the latest run of the displayed workflow, or undefined if it has not queued any of the extension's nodes. */
export function getActiveRun() {
  const workflow = getWorkflowStore().activeWorkflow;
  const run = workflow?.graph === app.rootGraph ? getRun(workflow) : undefined;
  return run?.graphId === app.rootGraph.id ? run : undefined;
}

/** For a node's `onExecutionStart`, which the front end calls only in the workflow that queued the job. */
export function markGraphStarted() {
  startedGraph = this.graph.rootGraph;
}

function startRun({ prompt_id: promptId, workflow_id: graphId }) {
  const { activeWorkflow, openWorkflows } = getWorkflowStore();
  const isUnroutedOwner = (workflow) => getRun(workflow)?.isUnrouted && getRun(workflow).graphId === graphId;
  const owner = startedGraph
    ? openWorkflows.find((workflow) => workflow.graph === startedGraph)
    : [activeWorkflow, ...openWorkflows].filter(Boolean).find(isUnroutedOwner);
  startedGraph = null;
  if (owner) runs.set(owner, createRun(graphId, { promptId, isRunning: true, isUnrouted: getRun(owner)?.isUnrouted }));
}

function concatenateOutputs(outputs) {
  const keys = ["text", "status", "images"];
  return Object.fromEntries(keys.map((key) => [key, outputs.flatMap((output) => output[key] ?? [])]));
}

/**
 * Merges a node's output with those of the ephemeral nodes of its graph expansions, one per list item. A cached
 * node has no ephemeral nodes, and repeats their outputs in `deferred`.
 */
function recordOutput(run, { node, display_node: displayNode, output }) {
  const id = displayNode ?? node;
  const sources = { ...run.outputs[id]?.sources, [node]: output };
  const sourceIds = Object.keys(sources).filter((sourceId) => sources[sourceId].status);
  sourceIds.sort((first, second) => first.localeCompare(second, "en", { numeric: true }));
  const parts = sourceIds.map((sourceId) => {
    const deferred = sourceIds.length === 1 ? (sources[sourceId].deferred ?? []) : [];
    return { ...concatenateOutputs([sources[sourceId], ...deferred.flat()]), sourceId };
  });
  if (parts.length) run.outputs[id] = { ...concatenateOutputs(parts), sources, parts };
  else run.outputs[id] = { ...output, parts: [{ ...output, sourceId: node }] };
}

function recordEvent(run, type, detail) {
  if (type === "executed" && detail.output) recordOutput(run, detail);
  if (type in TERMINATION_OUTPUTS) {
    run.outputs[detail.node_id] = { ...TERMINATION_OUTPUTS[type](detail), isTermination: true };
  }
  if (END_EVENTS.includes(type)) run.isRunning = false;
}

/** Completes `run` from the server's history, if the job has ended. */
async function replayHistory(run) {
  const job = (await (await api.fetchApi(`/history/${run.promptId}`)).json())[run.promptId];
  if (!job) return;
  for (const [node, output] of Object.entries(job.outputs)) {
    recordOutput(run, { node, display_node: job.meta?.[node]?.display_node, output });
  }
  for (const [type, detail] of job.status.messages) recordEvent(run, type, detail);
  run.hasMissedEvents = false;
}

function storeRuns() {
  const entries = getWorkflowStore().openWorkflows.flatMap((workflow) => {
    const run = getRun(workflow);
    return run ? [[workflow.path, { graphId: run.graphId, promptId: run.promptId }]] : [];
  });
  if (entries.length) sessionStorage.setItem(STORAGE_KEY, JSON.stringify(Object.fromEntries(entries)));
  else sessionStorage.removeItem(STORAGE_KEY);
}

/** Forgets closed workflows, and fetches what is missing from the active run. */
export async function refreshRuns() {
  for (const workflow of runs.keys()) if (!getWorkflowStore().isOpen(workflow)) runs.delete(workflow);
  const run = getActiveRun();
  if (run?.hasMissedEvents) await replayHistory(run);
}

/** Calls `onChange` after a run has changed. A graph for which `isTracked` returns false is ignored. */
export function trackRuns({ isTracked, onChange }) {
  const addListener = (type, listener) =>
    api.addEventListener(type, ({ detail }) => {
      listener(detail);
      onChange();
    });
  const findRun = (promptId) => getWorkflowStore().openWorkflows.map(getRun).find((run) => run?.promptId === promptId);

  // Results are cleared here too, because a prompt that fails validation never starts.
  addListener("promptQueueing", () => {
    const workflow = getWorkflowStore().activeWorkflow;
    if (!workflow || !isTracked(app.rootGraph)) return;
    if (!getActiveRun()?.isRunning) runs.set(workflow, createRun(app.rootGraph.id));
    getRun(workflow).isUnrouted = true;
  });
  addListener("promptQueued", () => {
    const run = getActiveRun();
    if (run) run.isUnrouted = false;
  });
  addListener("execution_start", startRun);
  for (const type of ["executed", ...END_EVENTS]) {
    addListener(type, (detail) => {
      const run = findRun(detail.prompt_id);
      if (run) recordEvent(run, type, detail);
    });
  }
  // The server sends `executing` with no node once the job is in its history.
  api.addEventListener("executing", ({ detail }) => detail === null && refreshRuns().then(onChange));
  api.addEventListener("reconnected", () => {
    for (const run of runs.values()) run.hasMissedEvents ||= run.isRunning;
    refreshRuns().then(onChange);
  });
  addEventListener("pagehide", storeRuns);
}
