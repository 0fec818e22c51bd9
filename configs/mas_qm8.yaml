# MAS on QM8: 12 properties of molecules' electronic spectra, with 16 simulated laboratories as clients.
#   easyfl-ext run configs/mas_qm8.yaml data.root=PATH/qm8.csv.gz
algorithm: mas
model: multitask
model_args:
  width: 32
data:
  dataset: molecules
  num_of_clients: 16
  train_test_split: 0.8
server:
  rounds: 20
  clients_per_round: 4
  test_every: 4
client:
  batch_size: 64
  optimizer: {lr: 0.01}
mas:
  splits: 2
  merge_rounds: 6
