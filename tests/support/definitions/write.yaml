include: _sums
task: write
tag: arithmetic
output_type: generate_until
doc_to_target: total
generation_kwargs: {until: ["\n", "and"], max_gen_toks: 12, do_sample: false}
filter_list:
  - name: whole
    filter: [{function: take_first}]
  - name: number
    filter: [{function: regex, regex_pattern: "(\\d+)"}, {function: take_first}]
metric_list: [{metric: exact_match}]
