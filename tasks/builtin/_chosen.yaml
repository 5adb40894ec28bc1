# This asks a user's file of questions with choices.
output_type: multiple_choice
test_split: test
fewshot_split: test
doc_to_text: prompt
doc_to_choice: letters
doc_to_target: right
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata: {version: 1, questions: true}
