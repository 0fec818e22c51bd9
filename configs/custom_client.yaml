# For applications/custom_client, which registers its client. Without it, this is plain FedAvg.
algorithm: fedavg
model: lenet
data:
  dataset: synthetic
  num_of_clients: 10
server:
  rounds: 10
  clients_per_round: 5
client:
  local_epoch: 2
  batch_size: 32
  optimizer:
    lr: 0.02
    momentum: 0.9
