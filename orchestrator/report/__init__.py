"""Writes the HTML report, a single file that opens offline.

Start at `page.py`, which gathers the data. `details.py` adds the parts that read samples, and `report.js` draws it all
with plotly.js.
"""
