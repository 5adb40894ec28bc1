include: _sums
task: either
output_type: multiple_choice
doc_to_text: !function sums.first_or_second
doc_to_choice: !function sums.either
doc_to_target: "make."
