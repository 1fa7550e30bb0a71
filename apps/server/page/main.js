// Connects the modules:
//   selection.js   files from the pickers, drops and the clipboard
//   jobs.js        the queue of files
//   connection.js  the server's state, the login and uploads, over http.js
//   results.js     the list and its summary
//   evidence.js    the report's dialog
//   storage.js     results across a reload
//   csv.js         the export
import { connectionEvents, connectToServer } from "./connection.js";
import { downloadCsv } from "./csv.js";
import { getElement, showNotice } from "./dom.js";
import { escapeUnprintable } from "./escaping.js";
import { hasToken } from "./http.js";
import { cancelJobs, clearJobs, createFailure, enqueueJobs, isPending, jobs } from "./jobs.js";
import { clearRows, scrollToRow, showBatch } from "./results.js";
import { listenForSelections } from "./selection.js";
import { loadSnapshot, saveSnapshot } from "./storage.js";

let unrestoredSnapshot = loadSnapshot();

function addSelections(selections) {
  const batchIndex = (jobs.at(-1)?.batchIndex ?? 0) + 1;
  const batch = selections.map(({ path, file }) => ({
    ...{ name: escapeUnprintable(path), batchIndex, file },
    ...(file ? { state: "waiting" } : createFailure("The browser could not read it.")),
  }));
  for (const job of batch) jobs.push(job);
  showBatch(batch);
  enqueueJobs(batch.filter(isPending));
  scrollToRow(batch[0]);
}

function restoreSnapshot() {
  if (!unrestoredSnapshot) return;
  const newJobs = jobs.splice(0); // added while the page waited for the token
  for (const job of newJobs) job.batchIndex += unrestoredSnapshot.jobs.at(-1).batchIndex;
  for (const job of [...unrestoredSnapshot.jobs, ...newJobs]) jobs.push(job);
  unrestoredSnapshot = null;
  showNotice("");
  clearRows();
  for (const batch of Map.groupBy(jobs, (job) => job.batchIndex).values()) showBatch(batch);
}

// Returns false if unloading the page now would lose results.
const saveResults = () => Boolean(unrestoredSnapshot) || saveSnapshot(jobs, hasToken());

getElement("export").onclick = () => downloadCsv(jobs);
getElement("cancel-all").onclick = () => cancelJobs(jobs);
getElement("clear").onclick = () => {
  if (!confirm("Remove every result from this page?")) return;
  unrestoredSnapshot = null;
  clearJobs();
  clearRows();
  showNotice("");
  saveResults();
};
// A phone may discard a hidden tab without any further event.
document.onvisibilitychange = window.onpagehide = () => void saveResults();
window.onbeforeunload = (event) => {
  if (!saveResults() || jobs.some(isPending)) event.preventDefault();
};
listenForSelections(addSelections, () => jobs.map((job) => job.name));
if (unrestoredSnapshot?.needsToken) {
  showNotice("Your earlier results will return once the token is accepted.");
  connectionEvents.addEventListener("ready", restoreSnapshot, { once: true });
} else {
  restoreSnapshot();
}
connectToServer();
