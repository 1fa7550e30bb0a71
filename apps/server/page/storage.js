// Keeps names and results in sessionStorage, which no other tab can read. Files, thumbnails and the
// token are never stored. A browser restores this storage with a closed tab, so snapshots expire.
import { createFailure, isPending } from "./jobs.js";

const STORAGE_KEY = `hfi-results-v1:${location.pathname}`;
const MAX_SNAPSHOT_AGE_MS = 3_600_000;
const INTERRUPTED_MESSAGE = "The page was reloaded or left before its turn came. Add it again.";

function serializeJob(job) {
  const { state, result } = isPending(job) ? createFailure(INTERRUPTED_MESSAGE) : job;
  return { name: job.name, batchIndex: job.batchIndex, state, result };
}

// Returns false if `jobs` could not be stored: the storage is disabled, or its quota is exceeded.
export function saveSnapshot(jobs, needsToken) {
  try {
    sessionStorage.removeItem(STORAGE_KEY);
    const snapshot = { saveTime: Date.now(), needsToken, jobs: jobs.map(serializeJob) };
    if (jobs.length) sessionStorage.setItem(STORAGE_KEY, JSON.stringify(snapshot));
    return true;
  } catch {
    return !jobs.length;
  }
}

// Returns {jobs, needsToken}, or null. An expired snapshot is deleted.
export function loadSnapshot() {
  try {
    const snapshot = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    if (snapshot && Date.now() - snapshot.saveTime < MAX_SNAPSHOT_AGE_MS) return snapshot;
    sessionStorage.removeItem(STORAGE_KEY);
  } catch {
    // The storage is disabled, so `saveSnapshot` fails and the page warns before it unloads.
  }
  return null;
}
