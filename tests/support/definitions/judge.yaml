include: _sums
task: judge
output_type: multiple_choice
doc_to_choice: ["no", "yes"]
doc_to_target: "{{a % 2}}"
metric_list: [{metric: acc}, {metric: acc_mutual_info}, {metric: brier_score}]
