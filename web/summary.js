// Converts node outputs, `{ text: [...], status: [...] }`, to the text and the status that are displayed.

export const STATUS_COLORS = { verified: "#1f5130", unverified: "#8a5a00", failed: "#b02323" };
const STATUSES_BY_SEVERITY = ["failed", "unverified", "verified", null];
const STATUS_MARKS = { verified: "✓", unverified: "?", failed: "✗" };

function getWorstStatus(statuses) {
  return STATUSES_BY_SEVERITY.find((status) => statuses.includes(status)) ?? null;
}

/** Summarizes one node's `outputs`. A node has several if it is in a subgraph that has several instances. */
export function summarizeOutputs(outputs) {
  const texts = outputs.flatMap((output) => output.text);
  const statuses = outputs.flatMap((output) => output.status);
  const resultCount = statuses.filter(Boolean).length;
  const separator = texts.some((text) => text.includes("\n")) ? "\n\n" : "\n";
  const status = getWorstStatus(statuses);
  if (resultCount < 2) return { text: texts.join(separator), status };
  const header = `${statuses.filter((value) => value === "verified").length} of ${resultCount} verified`;
  const entries = texts.map((text, index) => (statuses[index] ? `${STATUS_MARKS[statuses[index]]} ${text}` : text));
  return { text: [header, ...entries].join(separator), status };
}

/** Summarizes several nodes' `results`, each `{ node, output }`. The worst comes first, since the rest may not fit. */
export function summarizeNodes(results) {
  const getSeverityRank = ({ status }) => STATUSES_BY_SEVERITY.indexOf(status);
  const sections = results.map(({ node, output }) => ({ title: node.title, ...summarizeOutputs([output]) }));
  sections.sort((first, second) => getSeverityRank(first) - getSeverityRank(second));
  const texts = sections.map(({ title, text }) => (sections.length > 1 ? `${title}: ${text}` : text));
  return { text: texts.join("\n\n"), status: sections[0]?.status ?? null };
}
