# MOON on Fashion-MNIST, with skewed labels and every client in each round.
algorithm: moon
model: lenet
data:
  dataset: fashion_mnist
  num_of_clients: 10
  split_type: dir
  alpha: 0.5
  data_amount: 0.2
server:
  rounds: 20
  clients_per_round: 10
  test_every: 5
client:
  local_epoch: 1
  batch_size: 32
  optimizer:
    lr: 0.01
    momentum: 0.9
moon:
  mu: 0.1
  tau: 0.5
