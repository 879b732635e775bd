name: fold
channels:
  - conda-forge
  - bioconda
  - pytorch
dependencies:
  - python=3.10
  - cuda
  - gcc=12.4
  - conda-forge::OpenMM
  - setuptools=59.5.0
  - bioconda::hmmer==3.3.2
  - pytorch::pytorch=2.5
  - pytorch::pytorch-cuda=12.4
  - pip
  - pip:
      - deepspeed==0.14.5
      - -r more.txt
