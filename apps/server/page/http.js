let token = "";

export const hasToken = () => token !== "";

export function setToken(text) {
  token = String.fromCharCode(...new TextEncoder().encode(text.trim())); // a header value is a byte string
}

function parseJson(text) {
  try {
    return JSON.parse(text) ?? {};
  } catch {
    return {}; // a report, or a proxy's error page
  }
}

// A GET, or a POST of `file`. Resolves to {status, text, json, isTimeout}; status 0 is no response.
export function sendRequest(url, { file, signal, onProgress }) {
  const { promise, resolve } = Promise.withResolvers();
  const xhr = new XMLHttpRequest(); // fetch cannot report an upload's progress
  xhr.open(file ? "POST" : "GET", url);
  if (token) xhr.setRequestHeader("Authorization", `Bearer ${token}`);
  if (file) {
    xhr.setRequestHeader("Content-Type", "application/octet-stream");
    xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
  }
  signal.onabort = () => xhr.abort();
  xhr.onloadend = () => {
    const { status, responseText: text } = xhr;
    signal.onabort = null;
    resolve({ status, text, json: parseJson(text), isTimeout: signal.reason?.name === "TimeoutError" });
  };
  xhr.send(file);
  return promise;
}

export function describeFailure({ status, json, isTimeout, isFileUnreadable }) {
  if (isFileUnreadable) return "The file was moved, changed or deleted after you added it.";
  if (isTimeout) return "The server took too long to answer.";
  if (status === 401 && token) return "That token is wrong. Nothing is checked until you enter the right one.";
  if (status === 401) return "This server needs an access token. Nothing is checked until you enter it.";
  if (status === 429) return "The server is busy.";
  if (status === 503 && json.detail) return `The server is not ready: ${json.detail}.`;
  if ([0, 502, 503].includes(status)) return "The server cannot be reached.";
  return json.detail ? `The server says: ${json.detail}.` : `The server or a proxy failed (HTTP ${status}).`;
}
