# The MAS paper's experiment with the settings of its original code, for a GPU. docs/guides/taskonomy.md explains it.
# Give the folder and the buildings: data.root=PATH data.taskonomy.buildings=FILE
algorithm: mas
model: xception
data:
  dataset: taskonomy
  image_size: 256
  taskonomy:
    test_images: [1000, 2000]
    val_images: [0, 100]
    # As in the original, the test and validation images are trained on too. Set it to false for a fair test.
    train_on_all: true
    inputs: unit
    resize: bilinear
server:
  rounds: 100
  clients_per_round: 5
  test_every: 10
  batch_size: 32
client:
  task_str: sdnkt
  rotate_loss: true
  local_epoch: 5
  batch_size: 64
  num_workers: 4
  lookahead_step: 10
  optimizer: {type: SGD, lr: 0.1, lr_type: poly, momentum: 0.9, weight_decay: 1.0e-4}
mas:
  splits: 2
  merge_rounds: 70
  affinity_rounds: 10
