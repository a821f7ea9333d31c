#!/bin/sh
# Installs the peers of benchmarks.rebalance in $COREPAIR_PEERS. Needs micromamba and Maven.
set -eu
mkdir -p "$COREPAIR_PEERS"
cd "$COREPAIR_PEERS"

micromamba create --quiet --yes --prefix "$PWD/rebalancer" --channel conda-forge python=3.12 pip
rebalancer/bin/python -m pip install --quiet rebalancer==1.0.4

python3 -m venv watcher
watcher/bin/python -m pip install --quiet python-watcher==17.0.0

# The parent POMs of later versions do not resolve.
cat >pom.xml <<POM
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>corepair</groupId><artifactId>peers</artifactId><version>1</version>
  <dependencies><dependency>
    <groupId>org.btrplace</groupId><artifactId>scheduler-choco</artifactId><version>1.9.3</version>
  </dependency></dependencies>
</project>
POM
mvn --quiet --batch-mode dependency:copy-dependencies -DoutputDirectory=btrplace
