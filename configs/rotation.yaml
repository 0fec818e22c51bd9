# Each client's images are turned by an angle of its own. A fifth of the clients take no part in training.
task_id: rotation
model: lenet_bn
data:
  dataset: fashion_mnist
  data_amount: 0.1
  num_of_clients: 20
  feature_skew: rotation
  unseen_clients: 0.2
server: {rounds: 15, client_share: 1.0, test_every: 5}
client: {local_epoch: 1}
