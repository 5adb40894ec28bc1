include: _sums
task: predict
output_type: loglikelihood
doc_to_text: "{{a}} and {{b}} made "
doc_to_target: total
