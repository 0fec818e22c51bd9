# distilgpt2 learns Shakespeare through LoRA, a speaker a client. The table has the columns speaker and text.
#   easyfl-ext run configs/shakespeare_lora.yaml data.root=PATH/speeches.csv
model: hf
model_args:
  name: distilbert/distilgpt2
  lora: {r: 8, lora_alpha: 16}
data:
  dataset: text
  client_column: speaker
  min_texts: 20
  max_length: 64
  # Testing on a text costs half as much as training on it, and this run trains on about 500.
  train_test_split: 0.95
server:
  rounds: 8
  clients_per_round: 4
  test_every: 8
client:
  batch_size: 4
  local_steps: 4
  optimizer: {type: AdamW, lr: 0.002}
