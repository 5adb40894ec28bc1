# This asks a user's file of questions and answers.
output_type: generate_until
test_split: test
fewshot_split: test
doc_to_text: prompt
doc_to_target: answer
generation_kwargs: {until: ["\n\n", "\nQuestion:"], max_gen_toks: 256}
filter_list:
  - name: none
    filter: [{function: custom, filter_fn: !function written.extract}]
process_results: !function written.mark
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
  - {metric: contains, aggregation: mean, higher_is_better: true}
metadata: {version: 1, questions: true}
