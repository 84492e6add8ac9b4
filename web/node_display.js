// Displays a summary and output images on a node, on the canvas and in Nodes 2.0.
import { app } from "../../scripts/app.js";
import { STATUS_COLORS } from "./summary.js";

const BOX_WIDGET = "count_token_text";
const PANEL_WIDGET = "count_token_panel_text";
const PROGRESS_TEXT_WIDGET = "$$node-text-preview";

const findWidget = (node, name) => node.widgets?.find((widget) => widget.name === name);

export const hasResultBox = (node) => Boolean(findWidget(node, BOX_WIDGET));

/** Adds a read-only text box that is neither saved nor queued. It grows with the node unless `hasFixedHeight`. */
export function addResultBox(node, height, hasFixedHeight = false) {
  const element = document.createElement("textarea");
  Object.assign(element, { className: "comfy-multiline-input", placeholder: "Result", readOnly: true });
  element.dataset.captureWheel = "true";
  element.style.minHeight = `${height - 20}px`; // Nodes 2.0 ignores getMinHeight, which includes two 10 px margins
  const box = node.addDOMWidget(BOX_WIDGET, "count_token_result", element, {
    serialize: false,
    hideInPanel: true,
    getValue: () => element.value,
    setValue: (text) => (element.value = text),
    getMinHeight: () => height,
    getMaxHeight: () => (hasFixedHeight ? height : undefined),
  });
  // The parameters panel cannot show a DOM widget, so it gets a copy of the text.
  const panelText = node.addWidget("customtext", PANEL_WIDGET, "", () => {}, {
    serialize: false,
    read_only: true,
    surfaces: { canvas: "never", vueNode: "never", panel: "shown" },
  });
  for (const widget of [box, panelText]) Object.assign(widget, { label: "Result", serialize: false });
}

export function showSummary(node, { text, status }) {
  const box = findWidget(node, BOX_WIDGET);
  if (box.value !== text) box.value = findWidget(node, PANEL_WIDGET).value = text;
  Object.assign(box.element.style, { background: STATUS_COLORS[status] ?? "", color: status ? "white" : "" });
}

function getLocatorId(node) {
  return node.graph.isRootGraph ? `${node.id}` : `${node.graph.id}:${node.id}`;
}

/**
 * Removes the last live preview and progress text, which the front end would go on showing in place of `images`, the
 * node's output images.
 */
export function clearProgress(node, images) {
  const progressText = findWidget(node, PROGRESS_TEXT_WIDGET);
  if (progressText) node.removeWidget(progressText);
  node.onDrawBackground(); // updates `node.preview`, the array of live preview URLs that both renderers read
  if (!node.preview?.length) return;
  node.preview.length = 0;
  node.preview = node.imgs = undefined;
  // The canvas discards a preview that is still loading only if the array of output images has been replaced.
  app.nodeOutputs[getLocatorId(node)] = { images: [...images] };
}

/** Makes `images`, which may be empty, the node's output images, unless the front end already has. */
export function showImages(node, images) {
  const locatorId = getLocatorId(node);
  const joinFilenames = (items = []) => items.map((item) => item.filename).join();
  const isOutdated = (items) => joinFilenames(items) !== joinFilenames(images);
  if (isOutdated(app.nodeOutputs[locatorId]?.images)) app.nodeOutputs[locatorId] = { images };
  if (node.images?.length && isOutdated(node.images)) node.images = node.imgs = undefined; // the canvas's copy
}
