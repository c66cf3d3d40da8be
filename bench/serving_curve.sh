#!/bin/sh
# Measures latency against throughput: serves a model's shape with dummy weights, loads it with `tokamak bench`
# at each concurrency, and leaves serving-curve.{json,svg,html,log} in OUTPUT.
# Usage: bench/serving_curve.sh PROGRAM MODEL OUTPUT [OPTION OF SERVE...]    MODEL needs only a config.json.
set -eu
program=$1 model=$2 output=$3/serving-curve
mkdir -p "$3"
shift 3
: "${CLIENTS:=1,4,16,32,64,128,256}" "${ROUNDS:=1}" "${TOKENS_IN:=1000}" "${TOKENS_OUT:=1000}"
: "${LABEL:=$(basename "$model"), $TOKENS_IN tokens in and $TOKENS_OUT out}"

: >"$output.log"
"$program" serve "$model" --load-format dummy --port 0 --max-model-len $((TOKENS_IN + TOKENS_OUT)) \
    --disable-log-requests "$@" 2>>"$output.log" &
server=$!
trap 'kill $server 2>/dev/null; wait' EXIT
until url=$(grep -o 'listening on http://[0-9.:]*' "$output.log"); do
    kill -0 $server 2>/dev/null || { cat "$output.log" >&2 && exit 1; }
    sleep 0.1
done

bench() {
    "$program" bench --base-url "${url##* }" --random-input-len "$TOKENS_IN" --ignore-eos "$@"
}

# Another seed, or the first prompts of the curve would find these in the prefix cache.
bench --num-prompts 4 --random-output-len 8 --seed 1 >/dev/null
bench --curve "$CLIENTS" --curve-rounds "$ROUNDS" --random-output-len "$TOKENS_OUT" --label "$LABEL" \
    --result-filename "$output.json" --report "$output.html"
"$program" bench --report "$output.svg" "$output.json"
