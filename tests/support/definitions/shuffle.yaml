include: _sums
task: shuffle
output_type: multiple_choice
process_docs: !function sums.shuffled
doc_to_text: "What is {{a}} + {{b}}?\nA. {{choices[0]}}\nB. {{choices[1]}}\nC. {{choices[2]}}\nD. {{choices[3]}}\nAnswer:"
doc_to_choice: [A, B, C, D]
doc_to_target: right
