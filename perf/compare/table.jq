# Makes a Markdown table of the rows in $rows, from the lines that `contender` prints.
#
# Two virtual cores may share a cache in one round and not in the next, so rounds are sorted by how
# long a cache line took around them, and only like is set against like.

def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
def digits: (if . < 0.1 then 1e4 elif . < 10 then 100 elif . < 100 then 10 else 1 end) as $scale | . * $scale | round / $scale;
def scaled($units): if . >= 999.5 and ($units | length) > 1 then . / 1000 | scaled($units[1:]) else "\(digits) \($units[0])" end;
def shown($work):
  if $work | test(":(rate|windowed|packets):") then scaled(["/s", "k/s", "M/s"])
  elif $work | test(":bandwidth:") then scaled(["B/s", "kB/s", "MB/s", "GB/s"])
  elif $work | test("^instructions:") then tostring
  else scaled(["ns", "µs", "ms"]) end;

# The same bounds as `spinwire perf` has.
def speed: if test("^[a-z]") then . else tonumber | if . < 50 then "twin" elif . < 150 then "near" else "far" end end;
def summed($speed): if $speed == "best" then min elif $speed == "total" then add else median end;
def verdict($target):
  ($target | split(" ")) as [$way, $bound]
  | if $target == "" then "" elif (if $way == "<=" then . <= ($bound | tonumber) else . >= ($bound | tonumber) end) then "met"
    else "**short**" end;

def called($work): {
  floor: "floor", floor_p999: "floor", am_p50: "our median", aeron: "Aeron", ucx: "Open MPI, UCX", ob1: "Open MPI, ob1",
  tcp: "Open MPI, TCP", rxd: "Open MPI, rxd", ud_verbs: "UCX ud_verbs", ucx_counted: "UCX",
  small_shared: "our shared 8 B", small_copied: "our copied 8 B", round_trip: "our round trip",
  bare_xdp: "bare AF_XDP", am: (if $work | startswith("shm") then "ours without" else "our UDP" end),
  own_ucx: "the same, UCX", own_tcp: "the same, TCP", iperf3: "TCP", tls: "TLS over TCP"}[.] // .;

def aligned:
  (transpose | map(map(length) | max)) as $widths
  | [.[0], ($widths | map("-" * .))] + .[1:] | .[]
  | "| " + ([., $widths] | transpose | map((.[0] + " " * (.[1] + 1))[:.[1]]) | join(" | ")) + " |";

($missing | split(" ")) as $missing
| (reduce (inputs | split(" ") | select(length > 3)) as $sample ({};
    ($sample[3:] | map(speed) | unique) as $speeds
    | if $speeds | length == 1 then .["\($sample[0]) \($sample[1]) \($speeds[0])"] += [$sample[2] | tonumber] else . end
  )) as $rounds
| [["Work", "Cores", "Spinwire", "Against", "Its figure", "Ratio", "Target", "Verdict", "Rounds"]]
+ [ $rows | split("\n")[] | select(. != "") | split("|") as [$title, $work, $ours, $against, $target]
  | ($target | sub("<="; "≤") | sub(">="; "≥")) as $shown_target
  | [ ("twin", "near", "far", "any", "best", "total") as $speed
    | $rounds["\($work) \($ours) \($speed)"] as $mine
    | $rounds["\($work) \($against) \($speed)"] as $theirs
    | select($mine and ($theirs or $against == ""))
    | ($mine | summed($speed)) as $figure
    | if $against == "" then [$title, "", "\($figure)", "", "", "", $shown_target, ($figure | verdict($target)), "\($mine | length)"]
      else ($theirs | summed($speed)) as $other
      | [ $title, $speed, ($figure | shown($work)), ($against | called($work)), ($other | shown($work)), "\($figure / $other | digits)",
          $shown_target, ($figure / $other | verdict($target)), "\($mine | length), \($theirs | length)" ]
      end ]
  | if length > 0 then .[]
    else [$title, "", "", ($against | called($work)), "", "", $shown_target,
          (if IN($ours, $against; $missing[]) then "missing" else "no like rounds" end), ""] end ]
| aligned
