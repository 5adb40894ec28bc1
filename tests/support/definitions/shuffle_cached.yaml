include: shuffle.yaml
task: shuffle_cached
process_docs: !function sums.shuffled_and_cached
