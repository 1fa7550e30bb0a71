// A check may take minutes, so a frozen server is detected by a heartbeat: a periodic GET v1/info.
import { getElement, setText, setVisible } from "./dom.js";
import { describeFailure, sendRequest, setToken } from "./http.js";

const HEARTBEAT_INTERVAL_MS = 5_000;
const HEARTBEAT_TIMEOUT_MS = 15_000;
const RETRY_INTERVAL_MS = 1_500;
const UPLOAD_TIMEOUT_MS = 600_000; // until the response, from a server whose heartbeat succeeds

export const connectionEvents = new EventTarget(); // "ready": after each successful heartbeat
export let serverInfo = null; // the response of v1/info, while the server is ready
const uploadControllers = new Set();
let heartbeatTimer = 0;
let heartbeatCount = 0;
let lastUploadProgressTime = 0;

function scheduleHeartbeat(delayMs) {
  clearTimeout(heartbeatTimer);
  heartbeatTimer = setTimeout(sendHeartbeat, delayMs);
}

function renderState(text) {
  setText(getElement("state"), text);
  getElement("state").classList.toggle("problem", !serverInfo);
}

// Stops new uploads until a heartbeat succeeds.
export function reportOutage(response) {
  serverInfo = null;
  if (response.status === 401) {
    renderState(describeFailure(response));
    getElement("login").hidden = false;
    clearTimeout(heartbeatTimer);
  } else {
    renderState(`${describeFailure(response)} Pictures will wait, and be checked once it is ready.`);
    scheduleHeartbeat(RETRY_INTERVAL_MS);
  }
}

async function sendHeartbeat() {
  if (serverInfo && document.hidden && !uploadControllers.size) return scheduleHeartbeat(HEARTBEAT_INTERVAL_MS);
  const [heartbeatIndex, startTime] = [++heartbeatCount, performance.now()];
  const response = await sendRequest("v1/info", { signal: AbortSignal.timeout(HEARTBEAT_TIMEOUT_MS) });
  if (heartbeatIndex !== heartbeatCount) return; // superseded, as by one with another token
  if (response.isTimeout) {
    if (lastUploadProgressTime > startTime) return sendHeartbeat(); // an upload saturates a slow link
    for (const controller of uploadControllers) controller.abort(new DOMException("", "TimeoutError"));
  }
  if (!response.json.families) return reportOutage(response);
  serverInfo = response.json;
  renderState(`Ready. It knows the marks of: ${serverInfo.families.join("; ")}.`);
  setVisible(getElement("login"), false, getElement("select-files"));
  getElement("token").value = "";
  scheduleHeartbeat(HEARTBEAT_INTERVAL_MS);
  connectionEvents.dispatchEvent(new Event("ready"));
}

// Resolves to the response of `sendRequest`, with `isFileUnreadable`.
export async function uploadFile(url, file, signal, onProgress) {
  const controller = new AbortController();
  uploadControllers.add(controller);
  const response = await sendRequest(url, {
    file,
    signal: AbortSignal.any([signal, controller.signal, AbortSignal.timeout(UPLOAD_TIMEOUT_MS)]),
    onProgress(fraction) {
      lastUploadProgressTime = performance.now();
      if (!signal.aborted) onProgress(fraction);
    },
  });
  uploadControllers.delete(controller);
  // A browser reports a file that changed on disk as a network error.
  const isFileUnreadable = response.status === 0 && !(await canReadFile(file));
  return { ...response, isFileUnreadable };
}

const canReadFile = (file) => file.slice(0, 1).arrayBuffer().then(Boolean, () => false);

export function connectToServer() {
  getElement("login").onsubmit = (event) => {
    event.preventDefault();
    setToken(getElement("token").value);
    sendHeartbeat();
  };
  sendHeartbeat();
}
