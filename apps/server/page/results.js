import { cloneTemplate, getElement, setText, setUploadProgress, setVisible } from "./dom.js";
import { showEvidence } from "./evidence.js";
import { cancelJobs, enqueueJobs, isPending, jobEvents, jobs } from "./jobs.js";

const EMPTY_THUMBNAIL_URL = "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg'/>";
const CATEGORY_LABELS = {
  generated: "generated",
  declared: "with an AI label in the metadata",
  not_detected: "with no mark found",
  inconclusive: "cannot tell",
  error: "not checked",
  pending: "to go",
};

const rowElements = new WeakMap(); // by job
let summaryTimer = 0;

const getCategory = (job) => job.result?.words.category ?? (isPending(job) ? "pending" : "error");

function getHeadline({ state, result, uploadedFraction }) {
  if (state === "running") return uploadedFraction < 1 ? "Uploading…" : "Checking…";
  return result?.words.headline ?? (state === "waiting" ? "Waiting" : "Canceled");
}

function renderRow(job) {
  const element = rowElements.get(job);
  const select = (selector) => element.querySelector(selector);
  const createCell = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  const facts = job.result?.words.facts ?? [];
  element.className = `card ${getCategory(job)}`;
  const thumbnailUrl = job.thumbnailUrl ?? EMPTY_THUMBNAIL_URL;
  if (select(".thumbnail").getAttribute("src") !== thumbnailUrl) select(".thumbnail").src = thumbnailUrl;
  setText(select(".verdict"), getHeadline(job));
  select("dl").replaceChildren(...facts.flatMap(([label, text]) => [createCell("dt", label), createCell("dd", text)]));
  select("progress").hidden = job.state !== "running";
  setUploadProgress(select("progress"), job.uploadedFraction);
  setVisible(select(".cancel"), isPending(job), element);
  setVisible(select(".retry"), Boolean(job.file) && getCategory(job) === "error", element);
  setVisible(select(".show-evidence"), job.state === "done", element);
}

function createRow(job) {
  const element = cloneTemplate("row");
  element.querySelector(".name").textContent = job.name;
  for (const button of element.querySelectorAll("button")) button.ariaLabel = `${button.textContent}: ${job.name}`;
  element.querySelector(".cancel").onclick = () => cancelJobs([job]);
  element.querySelector(".retry").onclick = () => enqueueJobs([job]);
  element.querySelector(".show-evidence").onclick = () => showEvidence(job);
  rowElements.set(job, element);
  renderRow(job);
  return element;
}

function renderSummary() {
  const groups = Object.groupBy(jobs, getCategory);
  const counts = Object.entries(CATEGORY_LABELS)
    .filter(([category]) => groups[category])
    .map(([category, label]) => `${groups[category].length} ${label}`);
  setText(getElement("summary"), `${jobs.length} ${jobs.length === 1 ? "file" : "files"}: ${counts.join(", ")}`);
  setVisible(getElement("cancel-all"), Boolean(groups.pending), getElement("export"));
  setVisible(getElement("tools"), jobs.length > 0, getElement("select-files"));
}

// Inserts the rows at the top, where a result that arrives for an older row cannot displace them.
export function showBatch(batch) {
  const fragment = new DocumentFragment();
  for (const job of batch) fragment.append(createRow(job));
  getElement("results").prepend(fragment);
  renderSummary();
}

export const scrollToRow = (job) => rowElements.get(job).scrollIntoView({ block: "nearest" });

export function clearRows() {
  getElement("results").replaceChildren();
  setText(getElement("announcer"), "");
  renderSummary();
}

jobEvents.addEventListener("change", ({ detail: job }) => {
  renderRow(job);
  if (!isPending(job)) setText(getElement("announcer"), `${job.name}: ${getHeadline(job)}`);
  clearTimeout(summaryTimer); // one pass over the jobs, however many change together
  summaryTimer = setTimeout(renderSummary);
});
