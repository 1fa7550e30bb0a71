import { uploadFile } from "./connection.js";
import { cloneTemplate, getElement, setText, setUploadProgress, setVisible } from "./dom.js";
import { describeFailure } from "./http.js";

const HASH_MISMATCH_STATUS = 409;
const ARROW_SCROLL_PIXELS = 40;
const dialog = getElement("evidence");
let requestController = null;
let historyTraversal = null; // resolves when `history.back()`, which is asynchronous, has completed

// `controlId` is the one control that accompanies `text`.
function renderStatus(text, controlId) {
  setText(getElement("evidence-state"), text);
  for (const id of ["evidence-progress", "evidence-retry", "select-again"]) {
    setVisible(getElement(id), id === controlId, getElement("close"));
  }
}

function setReportVisible(isVisible) {
  getElement("evidence-status").hidden = isVisible;
  getElement("save").hidden = getElement("print").hidden = !isVisible;
}

// A frame does not break across printed pages, so a copy is printed. Its shadow root scopes the
// report's styles, and the page's policy blocks any script in it.
function createPrintCopy(reportDocument) {
  const host = Object.assign(document.createElement("div"), { id: "print-copy" });
  const nodes = reportDocument.querySelectorAll("head > style, body > *");
  host.attachShadow({ mode: "open" }).append(...Array.from(nodes, (node) => document.importNode(node, true)));
  return host;
}

// Each report gets a new frame: a navigation of an existing one would add a history entry.
function showReport(job, html) {
  const frame = Object.assign(cloneTemplate("report-frame"), { srcdoc: html });
  frame.onload = () => {
    frame.contentDocument.addEventListener("keydown", ({ key }) => key === "Escape" && closeEvidence());
    frame.contentWindow.focus();
    document.body.append(createPrintCopy(frame.contentDocument));
  };
  getElement("save").href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
  getElement("save").download = `${job.name}.evidence.html`;
  setReportVisible(true);
  dialog.append(frame);
}

async function requestReport(job, file) {
  const { signal } = (requestController = new AbortController());
  const renderProgress = (fraction) => {
    const text = fraction < 1 ? "Uploading…" : "Gathering the evidence. This takes about as long as the check did…";
    renderStatus(text, "evidence-progress");
    setUploadProgress(getElement("evidence-progress"), fraction);
  };
  renderProgress(0);
  getElement("evidence-retry").onclick = () => requestReport(job, file);
  const query = new URLSearchParams({ name: job.name, sha256: job.result.sha256 });
  const response = await uploadFile(`v1/explain?${query}`, file, signal, renderProgress);
  if (signal.aborted) return;
  if (response.status === 200) {
    job.file = file;
    showReport(job, response.text);
  } else if (response.status === HASH_MISMATCH_STATUS) {
    renderStatus("This is not the file that was checked, or it has been changed since.", "select-again");
  } else if (response.status === 401) {
    renderStatus(`${describeFailure(response)} Close this to do so.`);
  } else {
    renderStatus(describeFailure(response), response.isFileUnreadable ? "select-again" : "evidence-retry");
  }
}

export async function showEvidence(job) {
  await historyTraversal;
  if (!history.state?.hasEvidence) history.pushState({ hasEvidence: true }, ""); // so that Back closes it
  setText(getElement("evidence-name"), job.name);
  setReportVisible(false);
  getElement("evidence-file").onchange = ({ target }) => {
    if (target.files.length) requestReport(job, target.files[0]);
    target.value = "";
  };
  dialog.showModal();
  if (job.file) requestReport(job, job.file);
  else renderStatus("The page does not keep pictures after a reload, and needs this one for its evidence.", "select-again");
}

function closeEvidence() {
  if (!dialog.open) return;
  requestController?.abort();
  dialog.close();
  dialog.querySelector("iframe")?.remove();
  getElement("print-copy")?.remove();
  URL.revokeObjectURL(getElement("save").href);
  if (history.state?.hasEvidence) {
    historyTraversal = new Promise((resolve) => addEventListener("popstate", resolve, { once: true }));
    history.back();
  }
}

// The frame scrolls natively while it has the focus. This covers the toolbar's buttons.
function scrollReport(event) {
  const frame = dialog.querySelector("iframe");
  const pagePixels = frame?.clientHeight - ARROW_SCROLL_PIXELS;
  const reportPixels = frame?.contentDocument.documentElement.scrollHeight;
  const offset = {
    ...{ ArrowDown: ARROW_SCROLL_PIXELS, PageDown: pagePixels, End: reportPixels },
    ...{ ArrowUp: -ARROW_SCROLL_PIXELS, PageUp: -pagePixels, Home: -reportPixels },
  }[event.key];
  if (offset) frame?.contentWindow.scrollBy(0, offset);
}

dialog.onkeydown = scrollReport;
dialog.oncancel = (event) => event.target === dialog && closeEvidence(); // a file input's event bubbles
getElement("close").onclick = closeEvidence;
getElement("print").onclick = () => print();
getElement("select-again").onclick = () => getElement("evidence-file").click();
addEventListener("popstate", closeEvidence);
