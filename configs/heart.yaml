# The four hospitals of UCI's Heart Disease, as their files come. data.root is the folder that holds the four.
data:
  dataset: table
  columns: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
  targets: [num]
  positive: {num: [1, 2, 3, 4]}
  # slope, ca and thal are missing for most patients outside Cleveland.
  features: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak]
  categories: [cp, restecg]
  missing_values: {chol: [0], trestbps: [0], "*": ["?"]}
server:
  clients_per_round: 4
