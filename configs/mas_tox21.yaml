# MAS on Tox21: 12 toxicity assays, with 8 simulated laboratories as clients.
#   easyfl-ext run configs/mas_tox21.yaml data.root=PATH/tox21.csv.gz
# The norm and the optimiser are the best of three settings by validation AUC.
algorithm: mas
model: multitask
model_args:
  width: 128
  norm: batch
data:
  dataset: tox21
  train_test_split: 0.8
  validation_split: 0.1
server:
  rounds: 12
  clients_per_round: 8
  test_every: 2
client:
  batch_size: 128
  optimizer: {lr: 0.1, weight_decay: 0.001}
