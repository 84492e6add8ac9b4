// Shows results that are easy to overlook on a node, or whose node is hidden.
import { app } from "../../scripts/app.js";
import { STATUS_COLORS } from "./summary.js";

const FAILURE_TOAST_DURATION_MS = 10000;
// Between App mode's toolbar and its image. A toast would cover its inputs.
const BANNER_STYLE = `position: fixed; top: 88px; left: 50%; transform: translateX(-50%); z-index: 100;
  width: max-content; max-width: min(600px, 90vw); max-height: 50vh; overflow-y: auto; padding: 3px 12px;
  border-radius: 6px; color: white; font: 14px/20px sans-serif; white-space: pre-wrap; overflow-wrap: anywhere`;
const BANNER_DEFAULT_COLOR = "#444";

let banner = null;
let bannerText = "";

/** Shows the first line of each failed entry of a node's output, if there is one. */
export function showFailureToast({ text, status }) {
  const detail = text.filter((_, index) => status[index] === "failed").map((entry) => entry.split("\n")[0]).join("\n");
  const toast = { severity: "warn", summary: "Count Token", detail, life: FAILURE_TOAST_DURATION_MS };
  if (detail) app.extensionManager.toast.add(toast);
}

/** Shows the first line of `text` until it is replaced, and the rest on a click. Empty `text` removes the banner. */
export function setBanner({ text, status }) {
  if (text === bannerText) return;
  bannerText = text;
  banner?.remove();
  if (!text) return;
  const [firstLine, ...otherLines] = text.split("\n");
  const heading = Object.assign(document.createElement("summary"), { textContent: `Latest run: ${firstLine}` });
  banner = Object.assign(document.createElement("details"), { id: "count-token-banner", ariaLive: "polite" });
  banner.style.cssText = `${BANNER_STYLE}; background: ${STATUS_COLORS[status] ?? BANNER_DEFAULT_COLOR}`;
  banner.append(heading, otherLines.join("\n").trim());
  document.body.append(banner);
}
