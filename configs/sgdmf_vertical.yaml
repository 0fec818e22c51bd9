# Each client holds some items, and each rating is protected. Add data.root=FILE_OR_FOLDER, or the data is generated.
algorithm: sgdmf
sgdmf:
  partition: vertical
  epsilon: 4
