// Each file is one job and one request: waiting -> running -> done, failed or canceled.
import { connectionEvents, reportOutage, serverInfo, uploadFile } from "./connection.js";
import { describeFailure } from "./http.js";

const MAX_CONCURRENT_JOBS = 2; // one is uploaded while the other is scored
const MAX_OUTAGE_COUNT = 3; // a job fails after this many outages during its requests

// Each is {name, batchIndex, state, file, result, uploadedFraction, thumbnailUrl}, in the order of
// addition. `result` is a result of v1/score, or null. `file` is absent after a reload.
export const jobs = [];
export const jobEvents = new EventTarget(); // "change", with the job as its `detail`
const runningJobs = new Map(); // to each one's AbortController

export const isPending = (job) => job.state === "waiting" || job.state === "running";

export function createFailure(message) {
  const words = { headline: "Could not be checked", facts: [["Why", message]], category: "error" };
  return { state: "failed", result: { error: message, words } };
}

function updateJob(job, changes) {
  Object.assign(job, changes);
  jobEvents.dispatchEvent(new CustomEvent("change", { detail: job }));
}

// Resolves to an object URL of `file`, or to null if this browser cannot display its format.
function createImageUrl(file) {
  const { promise, resolve } = Promise.withResolvers();
  const url = URL.createObjectURL(file);
  const onerror = () => {
    URL.revokeObjectURL(url);
    resolve(null);
  };
  Object.assign(new Image(), { onload: () => resolve(url), onerror, src: url });
  return promise;
}

// Resolves to the changes that end this attempt.
async function checkFile(job, signal) {
  const maxBody = serverInfo.max_body;
  if (job.file.size > maxBody) return createFailure(`The file is over this server's limit of ${maxBody / 1e6} MB.`);
  job.thumbnailUrl ??= await createImageUrl(job.file);
  if (signal.aborted) return {};
  const url = `v1/score?words=true&hash=true&thumbnail=${!job.thumbnailUrl}`;
  const response = await uploadFile(url, job.file, signal, (uploadedFraction) => updateJob(job, { uploadedFraction }));
  if (signal.aborted) return {};
  if (response.json.results) {
    const [{ thumbnail, per_ae: _, ...result }] = response.json.results;
    result.checked_at = new Date().toISOString().replace(/\.\d+/, "");
    return { state: result.error ? "failed" : "done", result, thumbnailUrl: job.thumbnailUrl ?? thumbnail };
  }
  const isOutage = [0, 502].includes(response.status) && !response.isFileUnreadable;
  if ([401, 429, 503].includes(response.status) || (isOutage && ++job.outageCount < MAX_OUTAGE_COUNT)) {
    reportOutage(response);
    return { state: "waiting" };
  }
  return createFailure(describeFailure(response));
}

async function runJob(job) {
  const controller = new AbortController();
  runningJobs.set(job, controller);
  updateJob(job, { state: "running", uploadedFraction: 0 });
  const changes = await checkFile(job, controller.signal);
  if (controller.signal.aborted) return;
  runningJobs.delete(job);
  updateJob(job, changes);
  startJobs();
}

function startJobs() {
  while (serverInfo && runningJobs.size < MAX_CONCURRENT_JOBS) {
    const nextJob = jobs.find((job) => job.state === "waiting");
    if (!nextJob) break;
    runJob(nextJob);
  }
}

export function enqueueJobs(selectedJobs) {
  for (const job of selectedJobs) updateJob(job, { state: "waiting", result: null, outageCount: 0 });
  startJobs();
}

export function cancelJobs(selectedJobs) {
  for (const job of selectedJobs.filter(isPending)) {
    runningJobs.get(job)?.abort();
    runningJobs.delete(job);
    updateJob(job, { state: "canceled" });
  }
  startJobs();
}

export function clearJobs() {
  cancelJobs(jobs);
  for (const job of jobs.splice(0)) URL.revokeObjectURL(job.thumbnailUrl);
}

connectionEvents.addEventListener("ready", startJobs);
