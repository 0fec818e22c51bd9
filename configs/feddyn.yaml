# FedDyn on Fashion-MNIST, with skewed labels and half of the clients in each round.
algorithm: feddyn
model: lenet
data:
  dataset: fashion_mnist
  num_of_clients: 20
  split_type: dir
  alpha: 0.3
  data_amount: 0.2
server:
  rounds: 20
  clients_per_round: 10
  test_every: 5
client:
  local_epoch: 2
  batch_size: 32
  clip_grad: 10
  optimizer:
    lr: 0.1
    momentum: 0.0
feddyn:
  alpha: 0.1
