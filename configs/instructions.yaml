# SmolLM2 learns to answer through LoRA. Each JSON line has a `speaker`, who is the client, and `messages`.
#   easyfl-ext run configs/instructions.yaml data.root=PATH/dialogues.jsonl
model: hf
model_args:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8, lora_alpha: 16}
data:
  dataset: text
  messages_column: messages
  client_column: speaker
  max_length: 96
server:
  rounds: 4
  clients_per_round: 3
  test_every: 2
client:
  batch_size: 4
  local_steps: 2
  optimizer: {type: AdamW, lr: 0.002}
