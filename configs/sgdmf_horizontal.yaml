# Each client holds some users, and each rating is protected. Add data.root=FILE_OR_FOLDER, or the data is generated.
algorithm: sgdmf
sgdmf:
  partition: horizontal
  epsilon: 4
