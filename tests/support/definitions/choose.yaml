include: _sums
task: choose
tag: arithmetic
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: right
