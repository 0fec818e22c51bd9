# MAS on the generated rooms, with five of the nine Taskonomy tasks.
algorithm: mas
data:
  dataset: rooms
server:
  rounds: 30
  test_every: 5
client:
  task_str: sdnkt
mas:
  measure: updates
  splits: 2
