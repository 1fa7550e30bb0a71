// Each source yields selections: {path, file}, where `file` is null if the browser cannot read it.
import { getElement, showNotice } from "./dom.js";

const EMPTY_DIRECTORY_NOTICE = "That folder has no files to check.";
const TEXT_NOTICE = "Links and text cannot be checked. Copy the picture itself, or save it and choose the file.";

const isVisibleFile = ({ name }) => !name.startsWith(".");
const comparePaths = (a, b) => a.path.localeCompare(b.path, undefined, { numeric: true });
const createSelection = (file) => ({ file, path: file.webkitRelativePath || file.name });

async function readEntry(entry) {
  const callAsync = (object, method) => new Promise((resolve, reject) => object[method](resolve, reject));
  const path = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return [{ path, file: await callAsync(entry, "file") }];
    const reader = entry.createReader();
    const children = [];
    for (let batch; (batch = await callAsync(reader, "readEntries")).length; ) children.push(...batch);
    return (await Promise.all(children.filter(isVisibleFile).map(readEntry))).flat().sort(comparePaths);
  } catch {
    return [{ path, file: null }];
  }
}

async function readDroppedItem(item) {
  const entry = item.webkitGetAsEntry(); // synchronously: the browser clears the item after the event
  return entry?.isDirectory ? readEntry(entry) : [createSelection(item.getAsFile())];
}

// Browsers name every pasted bitmap "image.png".
function createPastedSelection(file, usedPaths) {
  if (!/^image\.\w+$/.test(file.name)) return createSelection(file);
  const formatPath = (number) => file.name.replace("image", `pasted-${number}`);
  let number = 1;
  while (usedPaths.has(formatPath(number))) number++;
  usedPaths.add(formatPath(number));
  return { file, path: formatPath(number) };
}

export function listenForSelections(onSelect, getUsedPaths) {
  function submitSelections(selections, emptyNotice) {
    showNotice(selections.length ? "" : emptyNotice);
    if (selections.length) onSelect(selections);
  }

  getElement("select-files").onclick = () => getElement("files").click();
  getElement("select-directory").onclick = () => getElement("directory").click();
  getElement("files").onchange = ({ target }) => {
    submitSelections([...target.files].map(createSelection), "");
    target.value = ""; // so that the same file can be selected again
  };
  getElement("directory").onchange = ({ target }) => {
    const selections = [...target.files].filter(isVisibleFile).map(createSelection);
    submitSelections(selections.sort(comparePaths), EMPTY_DIRECTORY_NOTICE);
    target.value = "";
  };
  // An empty directory leaves the input unchanged, which is indistinguishable from canceling.
  getElement("directory").oncancel = () => showNotice("Nothing was added: no folder was chosen, or it was empty.");
  document.onpaste = ({ clipboardData, target }) => {
    if (target === getElement("token") && !clipboardData.files.length) return;
    const usedPaths = new Set(getUsedPaths());
    submitSelections([...clipboardData.files].map((file) => createPastedSelection(file, usedPaths)), TEXT_NOTICE);
  };
  document.ondragover = (event) => {
    event.preventDefault();
    getElement("drop-zone").classList.add("dragging");
  };
  document.ondragleave = () => getElement("drop-zone").classList.remove("dragging");
  document.ondrop = async (event) => {
    event.preventDefault();
    getElement("drop-zone").classList.remove("dragging");
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const selections = (await Promise.all(items.map(readDroppedItem))).flat();
    submitSelections(selections, items.length ? EMPTY_DIRECTORY_NOTICE : TEXT_NOTICE);
  };
}
