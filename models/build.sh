#!/usr/bin/env bash
# Add an example model, and its predictions, to the current folder: build.sh NAME [OPTION ...]
set -euo pipefail
name=$1
shift
[[ ! -e $name.nc ]] || { echo "$name.nc exists, and must stay as it is" >&2; exit 1; }
register=$(mktemp -d)/register.csv
trap 'rm -r "$(dirname "$register")"' EXIT
bayes-cnb simulate --rows 3000 --seed 0 -o "$register"
bayes-cnb fit "$register" --start start --end end --exit exit --exits job,training,moved \
    --extract-date 2024-12-31 --id person "$@" -o "$name.nc"
bayes-cnb predict "$name.nc" people.csv --times 90,365 --interval 0.9 -o "$name.csv"
