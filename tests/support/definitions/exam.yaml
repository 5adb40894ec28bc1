group: exam
task:
  - group: paper
    task: [choose, either]
    aggregate_metric_list: [{metric: acc, weight_by_size: false}]
  - {task: judge, num_fewshot: 1}
aggregate_metric_list: [{metric: acc}]
