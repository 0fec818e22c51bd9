# FedRep on Fashion-MNIST, where each client sees few classes and is tested on a quarter of its own data.
algorithm: fedrep
model: lenet
test_mode: test_in_client
data:
  dataset: fashion_mnist
  num_of_clients: 20
  split_type: dir
  alpha: 0.1
  data_amount: 0.2
  train_test_split: 0.75
server:
  rounds: 20
  clients_per_round: 10
  test_every: 5
client:
  batch_size: 32
  optimizer:
    lr: 0.05
    momentum: 0.0
fedrep:
  local_param: [head]
  epoch_linear: 1
  epoch_feature: 1
