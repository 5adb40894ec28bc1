include: _sums
task: read
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: !function sums.story
