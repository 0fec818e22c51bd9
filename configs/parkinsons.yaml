# UCI's Parkinsons Telemonitoring (Tsanas and Little, 2009): 5,875 voice recordings of 42 people, each a client.
#   easyfl-ext run configs/parkinsons.yaml data.root=PATH/parkinsons_updrs.data
# Every training key is set here, so that another `algorithm` changes nothing else. Momentum is off as FedRep has none.
# The rate is the better of 0.2 and 0.4 by validation loss, summed over mas, fedavg, fedrep, local and centralized.
algorithm: mas
model: multitask
data:
  dataset: table
  client_column: "subject#"
  targets: [motor_UPDRS, total_UPDRS, HNR]
  train_test_split: 0.8
  validation_split: 0.1
server:
  rounds: 16
  clients_per_round: 42
  test_every: 2
client:
  batch_size: 64
  local_epoch: 1
  clip_grad: 5
  optimizer: {type: SGD, lr: 0.4, lr_type: poly, momentum: 0, weight_decay: 0.0001}
