"""Writes the HTML report, a single file that opens offline.

Start at `page.py`, which puts the file together. `measures.py` gathers the scores, and `differences.py` and
`details.py` add the parts that read samples. `script/` draws it all with plotly.js, starting at `main.js`.
"""
