// Shows the results of a workflow's latest run: on each node, on the subgraph nodes around it, and in App mode.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addResultBox, clearProgress, hasResultBox, showImages, showSummary } from "./node_display.js";
import { setBanner, showFailureToast } from "./notifications.js";
import { getActiveRun, markGraphStarted, refreshRuns, trackRuns } from "./runs.js";
import { summarizeNodes, summarizeOutputs } from "./summary.js";

// The nodes that always have a result box. The extension's other nodes get one when they have a result.
const NODE_OPTIONS = {
  CountPrompt: { boxHeight: 70 },
  CountTokenInject: { boxHeight: 70 },
  CountLayout: { boxHeight: 70, hasStatusImage: true },
  CountSampler: { boxHeight: 125, hasStatusImage: true, countsImages: true },
  CountSamplerAdvanced: { boxHeight: 125, hasStatusImage: true, countsImages: true },
  IterativeOptimizeLoop: { boxHeight: 125, hasStatusImage: true, countsImages: true },
  MetaDomainTrainer: { boxHeight: 90, hasStatusImage: true },
  SaveCountToken: { boxHeight: 120, repeatsInputStatus: true },
  LoadCountToken: { boxHeight: 120 },
  CountObjects: { boxHeight: 90, countsImages: true },
  FixCount: { boxHeight: 90, hasStatusImage: true, countsImages: true },
  ArrangeCount: { boxHeight: 90, hasStatusImage: true, countsImages: true },
};
const DEFAULT_BOX_HEIGHT = 125;
const PROMPT_WIDGET_HEIGHT = 90;

const isExtensionNode = (node) => node.constructor.nodeData?.category === "Count Token";
const hasResult = (output) => output?.status?.length > 0; // a sampler's output is empty while its expansion runs
const isTracked = (graph) => listNodes(graph).some(({ node }) => isExtensionNode(node));

/** Returns each node of `graph` and of its subgraphs with its execution id: "5:3" for node 3 in subgraph node 5. */
function listNodes(graph, prefix = "") {
  return graph.nodes.flatMap((node) => {
    const id = `${prefix}${node.id}`;
    return [{ id, prefix, node }, ...(node.subgraph ? listNodes(node.subgraph, `${id}:`) : [])];
  });
}

/** Returns the Fix Count nodes that get `node`'s image, or none if any other node gets it too. */
function getFixNodes(node) {
  const slots = ["IMAGE", "LATENT"].map((type) => node.outputs.findIndex((output) => output.type === type));
  const targets = slots.flatMap((slot) => (slot < 0 ? [] : (node.getOutputNodes(slot) ?? [])));
  return targets.every((target) => target.type === "FixCount" && target.mode === LiteGraph.ALWAYS) ? targets : [];
}

/** Whether a result is repeated outside its node: the count of a final image, a warning, an error or a cancellation. */
function isKeyResult({ prefix, node, output }, run) {
  if (output?.isTermination) return true;
  if (!hasResult(output) || !isExtensionNode(node) || NODE_OPTIONS[node.type]?.repeatsInputStatus) return false;
  const fixNodes = getFixNodes(node);
  if (fixNodes.length && fixNodes.every((fixNode) => run.outputs[`${prefix}${fixNode.id}`])) return false;
  return NODE_OPTIONS[node.type]?.countsImages || output.status.some((status) => status && status !== "verified");
}

/** `instances` has one item for each execution id of `node`. */
function renderNode(node, instances, keyResults, run) {
  const outputs = instances.map(({ output }) => output).filter(hasResult);
  const isInside = (result) =>
    isExtensionNode(result.node) && instances.some(({ id }) => result.id.startsWith(`${id}:`));
  const summary = node.subgraph ? summarizeNodes(keyResults.filter(isInside)) : summarizeOutputs(outputs);
  if (summary.text && !hasResultBox(node)) addResultBox(node, DEFAULT_BOX_HEIGHT);
  if (hasResultBox(node)) showSummary(node, summary);
  const images = outputs.flatMap((output) => output.images ?? []);
  if (!node.subgraph && (outputs.length === instances.length || !run.isRunning)) clearProgress(node, images);
  // A comparison image or training chart describes one run, so the previous run's must be removed.
  if (NODE_OPTIONS[node.type]?.hasStatusImage) showImages(node, images);
}

/** Runs once for each node's output, when its workflow is displayed. */
function handleNewOutput(node, output, isCanvasHidden) {
  // The front end drops outputs that arrive before POST /prompt has answered, as a cached run's do. Save Image would
  // then show the previous image beside this run's result.
  if (!isExtensionNode(node) && output.images) showImages(node, output.images);
  const hasToast = NODE_OPTIONS[node.type]?.hasStatusImage && !getFixNodes(node).length;
  if (hasToast && !isCanvasHidden) showFailureToast(output);
}

function renderResults() {
  const run = getActiveRun();
  const results = run ? listNodes(app.rootGraph).map((item) => ({ ...item, output: run.outputs[item.id] })) : [];
  const keyResults = results.filter((result) => isKeyResult(result, run));
  const isCanvasHidden = Boolean(run) && !app.canvas.canvas.offsetWidth; // App mode
  setBanner(summarizeNodes(isCanvasHidden ? keyResults : []));
  if (!run) return;
  for (const [node, instances] of Map.groupBy(results, (result) => result.node)) {
    if (node.subgraph || isExtensionNode(node)) renderNode(node, instances, keyResults, run);
  }
  for (const { node, output } of results) {
    for (const part of (output?.parts ?? []).filter(({ sourceId }) => !run.handledIds.has(sourceId))) {
      run.handledIds.add(part.sourceId);
      handleNewOutput(node, part, isCanvasHidden);
    }
  }
  app.canvas.setDirty(true, true);
}

app.registerExtension({
  name: "CountToken.Results",
  nodeCreated(node) {
    if (!isExtensionNode(node)) return;
    node.onExecutionStart = markGraphStarted;
    const options = NODE_OPTIONS[node.comfyClass];
    if (!options) return;
    const prompt = node.widgets?.find((widget) => widget.type === "customtext");
    if (prompt) prompt.options.getMinHeight = () => PROMPT_WIDGET_HEIGHT;
    addResultBox(node, options.boxHeight, options.hasStatusImage); // the image gets the remaining height
  },
  afterLoadGraph() {
    renderResults();
    refreshRuns().then(renderResults);
  },
  setup() {
    trackRuns({ isTracked, onChange: renderResults });
    api.addEventListener("graphChanged", renderResults);
    new ResizeObserver(renderResults).observe(app.canvas.canvas); // entering or leaving App mode has no event
  },
});
