export const getElement = (id) => document.getElementById(id);
export const cloneTemplate = (id) => document.importNode(getElement(id).content.firstElementChild, true);

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text; // or a screen reader announces it again
}

// If hiding `element` would lose the keyboard focus, `focusFallback` receives it.
export function setVisible(element, isVisible, focusFallback) {
  if (!isVisible && element.contains(document.activeElement)) focusFallback.focus({ preventScroll: true });
  element.hidden = !isVisible;
}

// After the upload, the server reports no progress, so the bar becomes indeterminate.
export function setUploadProgress(progressBar, fraction) {
  if (fraction < 1) progressBar.value = fraction;
  else progressBar.removeAttribute("value");
}

export const showNotice = (text) => setText(getElement("notice"), text);
