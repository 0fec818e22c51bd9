# For main.py, which registers the data and the model.
model: linear_hazard
data:
  dataset: tcga_brca
server:
  rounds: 50
  clients_per_round: 6
  test_every: 50
client:
  optimizer: {lr: 0.03, weight_decay: 0.001}
