"""Prints a browser page to PDF."""

import re


def print_headings(page, paper_format="A4"):
    """Return the headings on each page, from the outline. It is empty under a modal dialog."""
    margin = dict.fromkeys(("top", "right", "bottom", "left"), "1cm")  # the print dialog's default
    pdf = page.pdf(format=paper_format, margin=margin, outline=True, tagged=True).decode("latin-1")
    headings = {number: [] for number in re.findall(r"(\d+) 0 obj\s*<</Type /Page\b", pdf)}
    for title, number in re.findall(r"/Title \((.*)\)\s*/Dest \[(\d+) 0 R", pdf):
        headings[number].append(title)
    return list(headings.values())
