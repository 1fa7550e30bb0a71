import { escapeFormulas } from "./escaping.js";

const COLUMNS = [
  ...["name", "verdict", "family", "p_value", "reason", "declared", "score", "ae", "error"],
  ...["declared_certainty", "edited_with", "frame_index", "frame_count", "skipped_frame_count"],
  ...["sha256", "checked_at"],
];

function formatCell(value) {
  return typeof value === "string" ? `"${escapeFormulas(value).replaceAll('"', '""')}"` : (value ?? "");
}

function formatLine({ name, state, result }) {
  const record = { ...(result ?? { error: state === "canceled" ? "canceled" : "not checked yet" }), name };
  if (!result?.words.shows_score) record.score = record.ae = null;
  return COLUMNS.map((column) => formatCell(record[column])).join(",");
}

export function downloadCsv(jobs) {
  const text = ["\ufeff" + COLUMNS.join(","), ...jobs.map(formatLine), ""].join("\r\n");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "hfi-results.csv" }).click();
  URL.revokeObjectURL(href);
}
