# MAS on real Taskonomy, for a GPU. Give the folder: data.root=PATH
algorithm: mas
model: resnet_multitask
data:
  dataset: taskonomy
  image_size: 256
server:
  rounds: 100
  clients_per_round: 4
  test_every: 5
  batch_size: 32
client:
  task_str: sdnkt
  rotate_loss: true
  batch_size: 64
  num_workers: 4
mas:
  splits: 2
  merge_rounds: 30
