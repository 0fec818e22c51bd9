# MAS on real images: two Fashion-MNIST items on one canvas, and five tasks.
algorithm: mas
model: multitask
model_args:
  width: 16
data:
  dataset: multi_fashion
  num_of_clients: 16
  samples_per_client: 512
server:
  rounds: 40
  clients_per_round: 4
  test_every: 4
client:
  batch_size: 32
mas:
  measure: updates
  splits: 2
  merge_rounds: 12
