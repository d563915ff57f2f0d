-- A Wireshark dissector for Spinwire over UDP, RoCE and InfiniBand. docs/captures.md tells how to
-- use it. Ports are not fixed, so packets are recognised by their shape.

local spinwire = Proto("spinwire", "Spinwire")
local fields = {}

local resend = ProtoExpert.new(
    "spinwire.resend", "Sent again", expert.group.SEQUENCE, expert.severity.NOTE)
local unreadable = ProtoExpert.new(
    "spinwire.unreadable", "Not understood", expert.group.UNDECODED, expert.severity.WARN)
spinwire.experts = { resend, unreadable }

---------------------------------------------------------------------------------------------------
-- Layouts

local INTEGERS = {
    [1] = ProtoField.uint8, [2] = ProtoField.uint16, [4] = ProtoField.uint32, [8] = ProtoField.uint64,
}

local function field(name, make, ...)
    local title = name:match("[^.]*$"):gsub("_", " "):gsub("^%l", string.upper)
    fields[name] = fields[name] or make("spinwire." .. name, title, ...)
    return fields[name]
end

-- Reads "name:size" for an integer, with an x after it for hexadecimal or a b for bytes.
-- `names` gives the values of a field, or the bits of the one called flags, and perhaps `masks`.
local function layout(prefix, text, names)
    local parts = { size = 0 }
    for name, size, style in text:gmatch("([%w_]+):(%d+)(%a?)") do
        local part = { name = name, size = tonumber(size), bits = {} }
        local values = names and names[name]
        if name == "flags" then
            for place, bit in ipairs(values) do
                local mask, width = math.floor(2 ^ (place - 1 + (values.skip or 0))), 8 * part.size
                part.bits[place] = field(prefix .. "flags." .. bit, ProtoField.bool, width, nil, mask)
            end
            values = nil
        end
        if style == "b" then
            part.field = field(prefix .. name, ProtoField.bytes)
        else
            local shown = style == "x" and base.HEX or base.DEC
            local mask = names and names.masks and names.masks[name]
            part.field = field(prefix .. name, INTEGERS[part.size], shown, values, mask)
        end
        parts[#parts + 1], parts.size = part, parts.size + part.size
    end
    return parts
end

-- Shows as much of a layout as lies between `at` and `limit`. Gives the offset after it, and the
-- values that fit a number.
local function show(parts, tree, tvb, at, limit)
    local values = {}
    for _, part in ipairs(parts) do
        if at + part.size <= math.min(limit, tvb:len()) then
            local range = tvb(at, part.size)
            local item = tree:add_le(part.field, range)
            for _, bit in ipairs(part.bits) do item:add_le(bit, range) end
            if part.size <= 8 then values[part.name] = range:le_uint64():tonumber() end
        end
        at = at + part.size
    end
    return at, values
end

-- As much of the span as was captured.
local function span(tvb, at, limit)
    at = math.min(at, tvb:len())
    return tvb(at, math.max(math.min(limit, tvb:len()) - at, 0))
end

local function show_bytes(which, tree, tvb, at, limit)
    if at < math.min(limit, tvb:len()) then return tree:add(which, span(tvb, at, limit)) end
end

local function show_each(parts, title, tree, tvb, at, limit)
    while at + parts.size <= math.min(limit, tvb:len()) do
        at = show(parts, tree:add(tvb(at, parts.size), title), tvb, at, limit)
    end
end

local function has_bit(flags, mask)
    return flags % (2 * mask) >= mask
end

local payload = field("payload", ProtoField.bytes)
local ciphertext = field("ciphertext", ProtoField.bytes)
local tag = field("tag", ProtoField.bytes)
local TAG = 16

-- For a packet that ends with a tag, which `spinwire decrypt` leaves as zeros. Shows the body from
-- `at` if it is still encrypted, and otherwise gives its end.
local function show_sealed(tree, tvb, at, ending)
    local limit = math.max(ending - TAG, at)
    if ending - limit == TAG and ending <= tvb:len() and tvb:raw(limit, TAG) == ("\0"):rep(TAG) then
        return limit
    end
    show_bytes(ciphertext, tree, tvb, at, limit)
    show_bytes(tag, tree, tvb, limit, ending)
end

---------------------------------------------------------------------------------------------------
-- Records

local RECORDS = {
    { "active", "" },
    { "timed active", "sent_at:8" },
    { "tagged", "tag:8 immediate:8" },
    { "active request", "unused:8 sent_at:8 length:8 address:8x drained_by:8" },
    { "tagged request", "tag:8 immediate:8 length:8 address:8x drained_by:8" },
    { "clear to send", "message:8 length:8 address:8x" },
    { "done", "message:8" },
    { "chunk", "message:8 offset:8" },
    { "read open", "pair:4 queue_pair:4 first_packet:4 longest:4 depth:1 rail:1" },
    { "read accept", "pair:4 queue_pair:4 first_packet:4 longest:4 depth:1 rail:1" },
    { "read close", "pair:4" },
    { "read refuse", "pair:4" },
    { "read request", "pair:4 slot:4 message:8 offset:8 length:8" },
    { "read key", "pair:4 slot:4 address:8x key:4x" },
    { "signals", "summary:8x paused_0:8x paused_64:8x paused_128:8x paused_192:8x handled:8 serial:2" },
    { "shared", "pool:8x offset:8 length:8 index:8 ticket:8x" },
    { "notification", "immediate:8 region_key:8x offset:8 length:8" },
    { "access", "region_key:8x offset:8 rest:8" },
    { "access reply", "" },
    { "access denial", "region_key:8x offset:8 reason:1" },
    { "region offer", "id:8x identity:8x descriptor:4 rights:4x" },
    { "pool offer", "id:8x identity:8x descriptor:4 rights:4x" },
    { "pool answer", "identity:8x" },
}
local LONGEST_RECORD = 32896

-- Splits a list of { name, layout } whose first is of kind `first`.
local function kinds(prefix, list, first, names)
    local titles, bodies = {}, {}
    for place, entry in ipairs(list) do
        titles[place - 1 + first] = entry[1]
        bodies[place - 1 + first] = layout(prefix, entry[2], names and names[entry[1]])
    end
    return titles, bodies
end

local RECORD_NAMES, RECORD_BODIES = kinds("record.", RECORDS, 1)
local RECORD = layout("record.", "kind:1 padding:1 words:2 label:4", { kind = RECORD_NAMES })
-- By the low byte of an access's label.
local VERBS = { "put", "get", "atomic", "fetch atomic", "pull", "push", "lend", "return" }
local continuation = field("continuation", ProtoField.bytes)

-- Shows the records from `at` to `limit`, and counts them by name in `seen`. Gives the bytes of the
-- last that are yet to come, or nothing if one is impossible.
local function show_records(tree, tvb, at, limit, seen)
    while at < limit do
        if at + RECORD.size > tvb:len() then return end
        local kind, padding = tvb(at, 1):uint(), tvb(at + 1, 1):uint()
        local size = 8 * tvb(at + 2, 2):le_uint()
        local name, body = RECORD_NAMES[kind], RECORD_BODIES[kind]
        if not name or padding >= 64 or size > LONGEST_RECORD or size < 8 + body.size + padding then
            return nil, at
        end
        local ending = math.min(at + size - padding, limit)
        local record = tree:add(span(tvb, at, ending), "Record: " .. name)
        if name == "access" then record:append_text(", " .. (VERBS[tvb(at + 4, 1):uint()] or "unknown")) end
        local rest = show(body, record, tvb, show(RECORD, record, tvb, at, ending), ending)
        show_bytes(payload, record, tvb, rest, ending)
        if not seen[name] then seen[#seen + 1] = name end
        seen[name], at = (seen[name] or 0) + 1, at + size
    end
    return at - limit
end

---------------------------------------------------------------------------------------------------
-- Packets between two workers

local ACK, MAIN, SIDE, FRAGMENT = 0x20, 0x21, 0x22, 0x23
local FORMS = { [ACK] = "ack", [MAIN] = "main", [SIDE] = "side", [FRAGMENT] = "fragment" }
local KEY_PHASE, ENCRYPTED, RESENT, LONGEST_PACKET = 4, 8, 16, 4096
for form = ACK, FRAGMENT do
    FORMS[form + ENCRYPTED], FORMS[form + ENCRYPTED + KEY_PHASE] = FORMS[form], FORMS[form]
end
local HEADER = layout("", [[
    form:1x flags:1x sequence:2 packet_number:4 connection:8x main_ack:2 side_ack:2 credit:2 handled:2
]], { form = FORMS, flags = { "ping", "resent", "credit_blocked", "rescued", "wide", skip = 3 } })
local ACK_FIELDS = layout("ack.", "largest_received:4 flags:4x handled:8", {
    flags = { "reordered", "no_room", "main_bitmap", "side_bitmap", "mtu_probe", "piece" },
})
local HAS_PIECE, PIECE = 32, layout("ack.piece.", "offset:4 total:4")
local BITMAPS = {
    { flag = 4, size = 64, field = field("ack.main_bitmap", ProtoField.bytes) },
    { flag = 8, size = 128, field = field("ack.side_bitmap", ProtoField.bytes) },
}
local rail = field("rail", ProtoField.uint8, base.DEC, nil, 7)
local key_phase = field("key_phase", ProtoField.bool, 8, nil, KEY_PHASE)
local encrypted = field("encrypted", ProtoField.bool, 8, nil, ENCRYPTED)
local checksum = field("checksum", ProtoField.uint32, base.HEX)
local first_sent_in = field("first_sent_in", ProtoField.framenum)

-- By connection id: the frame and packet number with which each sequence of a lane first came, and
-- the bytes of a record that were yet to come at each sequence of the main lane.
local flows = {}

function spinwire.init()
    flows = {}
end

local function is_packet(tvb, at)
    if at + HEADER.size >= tvb:len() then return false end
    local form, credit = tvb(at, 1):uint(), tvb(at + 20, 2):le_uint()
    local has_records = form == MAIN or form == SIDE
    return FORMS[form] and credit > 0 and credit <= 512
        and (tvb:reported_len() - at) % 4 == 0
        and (not has_records or RECORD_NAMES[tvb(at + HEADER.size, 1):uint()])
end

-- Where the packet at `at` ends, if there is one. With segmentation offload a capture holds a whole
-- burst as one datagram, so the next packet is sought by its connection id. A payload may have those
-- bytes too.
local function end_of_packet(tvb, at)
    if not is_packet(tvb, at) then return end
    local rest = tvb:raw(at + HEADER.size, math.min(LONGEST_PACKET, tvb:len() - at - HEADER.size))
    local id, found = tvb:raw(at + 8, 8), 16
    repeat
        found = rest:find(id, found + 1, true)
    until not found or is_packet(tvb, at + HEADER.size + found - 9)
    return found and at + HEADER.size + found - 9 or math.min(tvb:reported_len(), at + LONGEST_PACKET)
end

local function show_lane(tree, tvb, at, limit, header, flow)
    local seen = {}
    local carried = header.form ~= FRAGMENT and 0 or flow.carried[header.sequence]
    if carried and carried > 0 then
        show_bytes(continuation, tree, tvb, at, math.min(at + carried, limit))
        seen[1], seen.continuation = "continuation", 1
    end
    local to_come, stuck_at = show_records(tree, tvb, at + (carried or 0), limit, seen)
    if stuck_at and carried then
        tree:add_tvb_expert_info(unreadable, span(tvb, stuck_at, limit))
    elseif stuck_at then
        show_bytes(continuation, tree, tvb, stuck_at, limit):append_text(" (its start was not seen)")
        seen[#seen + 1], seen.continuation = "continuation", 1
    end
    local following = (header.sequence + 1) % 0x10000
    if header.form ~= SIDE and (carried or not flow.carried[following]) then
        flow.carried[following] = to_come
    end
    for place, name in ipairs(seen) do
        seen[place] = seen[name] == 1 and name or seen[name] .. " " .. name
    end
    return table.concat(seen, ", ")
end

local function show_ack(tree, tvb, at, limit)
    local rest, ack = show(ACK_FIELDS, tree, tvb, at, limit)
    for _, bitmap in ipairs(BITMAPS) do
        if has_bit(ack.flags or 0, bitmap.flag) then
            show_bytes(bitmap.field, tree, tvb, rest, math.min(rest + bitmap.size, limit))
            rest = rest + bitmap.size
        end
    end
    if has_bit(ack.flags or 0, HAS_PIECE) then show(PIECE, tree, tvb, rest, limit) end
end

-- A sequence comes round again, but never within 16,384 packet numbers.
local function show_first_sending(tree, header, flow, frame)
    local key = header.sequence + (header.form == SIDE and 0x10000 or 0)
    local first = flow.first[key]
    if not first or (header.packet_number - first.number + 0x4000) % 0x100000000 >= 0x8000 then
        flow.first[key] = { frame = frame, number = header.packet_number }
    elseif first.frame < frame then
        tree:add(first_sent_in, first.frame):set_generated()
    end
end

local function show_packet(tree, tvb, at, ending, frame)
    local id, limit = tvb:raw(at + 8, 8), ending - (ending - at) % 8
    local rest, header = show(HEADER, tree, tvb, at, limit)
    flows[id] = flows[id] or { first = {}, carried = { [tvb(at + 11, 2):le_uint()] = 0 } }
    local summary, is_encrypted = string.format("Ack=%.0f", header.main_ack), has_bit(header.form, ENCRYPTED)
    if is_encrypted then
        tree:add(encrypted, tvb(at, 1))
        tree:add(key_phase, tvb(at, 1))
        header.form, limit = ACK + header.form % KEY_PHASE, show_sealed(tree, tvb, rest, ending)
    end
    if header.form == ACK then
        if limit then show_ack(tree, tvb, rest, limit) end
    else
        local contents = limit and show_lane(tree, tvb, rest, limit, header, flows[id]) or "encrypted"
        local lane = header.form == SIDE and "Side" or "Seq"
        summary = string.format("%s=%.0f %s %s", lane, header.sequence, summary, contents)
        show_first_sending(tree, header, flows[id], frame)
    end
    tree:add(rail, tvb(at + 1, 1))
    if not is_encrypted and limit + 4 == ending and ending <= tvb:len() then
        tree:add_le(checksum, tvb(limit, 4))
    end
    return summary, has_bit(header.flags, RESENT)
end

---------------------------------------------------------------------------------------------------
-- Packets of multicast groups

local GROUP_NAMES, GROUP_BODIES = kinds("group.", {
    { "data", "" },
    { "repair", "" },
    { "beacon", [[age:8 timeout:8 floor:8 resume_position:8 resume_sequence:8 next:8 place:8x
                  audience:4 history:1 flags:1x generation:4 key:16b volume:8 mtu:2 pause:4
                  oldest:8]] },
    { "welcome", "" },
    { "report", [[subscriber:8x count:8 beacon_age:8 age:8 timeout:8 seen:8 taken_position:8
                  taken_sequence:8 missed:8 replayed:8 successor:8x volume:8 window:4 mtu:2
                  probe:2 flags:1x name_len:1]] },
    { "certificate", "signature:64b signed_epoch:8x name:64b term:8x first:8" },
    { "call", "" },
    { "probe", "" },
    { "keepalive", "subscriber:8x age:8" },
    { "fetch", "subscriber:8x count:8 beacon_age:8 replay:8x from:8 until:8 seen:8 address_len:1" },
    { "replay", "replay:8x answers:8" },
}, 1, {
    beacon = { flags = { "waits", "asks", "ended", "closed", skip = 1 } },
    report = { flags = { "joining", "leaving", "knows_end", "challenge", "wants_encryption", "drained", "unreachable",
                         "observer" } },
})
local CLEAR = 128
local GROUP = layout("group.", "number:8 version:1 kind:1 epoch:6b position:8 salt:4x sealing_key:4x",
    { kind = GROUP_NAMES, masks = { kind = CLEAR - 1 } })
local KEY_ID = layout("group.", "accepted_key:4x")
local ADMISSION = layout("group.", "subscriber:8x count:8 start_position:8 start_sequence:8 flags:1x",
    { flags = { "early", "ahead", "evicted" } })
local HOLE = layout("group.hole.", "offset:4 len:4")
local subscriber_name = field("group.subscriber_name", ProtoField.string)
local port_address = field("group.port_address", ProtoField.bytes)

local function end_of_group_packet(tvb, at)
    if at + GROUP.size > tvb:len() or tvb(at + 8, 1):uint() ~= 2 then return end
    local kind, rest, whole = tvb(at + 9, 1):uint() % CLEAR, at + GROUP.size, tvb:reported_len()
    local name, body = GROUP_NAMES[kind], GROUP_BODIES[kind]
    -- No stream has come as far as the top byte of its position.
    if not body or tvb(at + 23, 1):uint() ~= 0 or rest + body.size + TAG > whole then return end
    -- The next of a burst is sought by its epoch, which these two have in their bodies.
    if name == "certificate" or name == "call" or rest >= tvb:len() then return whole end
    local following = tvb:raw(rest):find(tvb:raw(at + 10, 6), TAG + 11, true)
    return following and rest + following - 11 or whole
end

local function show_group_packet(tree, tvb, at, ending)
    local start, header = show(GROUP, tree, tvb, at, ending)
    local kind, limit = header.kind % CLEAR, ending - TAG
    local name = GROUP_NAMES[kind]
    local summary = string.format("Group %s Position=%.0f", name, header.position)
    if (name == "beacon" or name == "call") and start < tvb:len() then
        local list_end = math.min(start + 1 + KEY_ID.size * tvb(start, 1):uint(), limit)
        show_each(KEY_ID, "Accepted key", tree, tvb, start + 1, list_end)
        start = list_end
    end
    if header.kind < CLEAR then
        show_sealed(tree, tvb, start, ending)
        return summary .. " encrypted", name == "repair"
    end
    local rest, body = show(GROUP_BODIES[kind], tree, tvb, start, limit)
    if name == "beacon" then
        show_bytes(port_address, tree, tvb, rest, limit)
    elseif name == "welcome" or name == "certificate" then
        show_each(ADMISSION, "Admission", tree, tvb, rest, limit)
    elseif name == "report" or name == "fetch" then
        local holes = rest + (body.name_len or body.address_len or 0)
        show_bytes(name == "report" and subscriber_name or port_address, tree, tvb, rest, math.min(holes, limit))
        show_each(HOLE, "Hole", tree, tvb, holes, limit)
    elseif name ~= "call" and name ~= "probe" then
        show_bytes(payload, tree, tvb, rest, limit)
    end
    return summary, name == "repair"
end

---------------------------------------------------------------------------------------------------
-- Set-up and heartbeats between two nodes

local TERMS = "features:8x serial:8 connection_id:8x mtu:2 checksum:1 encryption:1 exchange_len:4"
local BEAT = "sequence:8 timeout:8 watch:1 heard:8 unattended:8 occupied:1 moved:4"
local CONTROL_NAMES, CONTROL_BODIES = kinds("control.", {
    { "refusal", "refusal:1" },
    { "hello", "from_worker:4 to_worker:4" },
    { "challenge", "worker:4 cookie:24b offers:4" },
    { "proposal", "from_worker:4 to_worker:4 cookie:24b watch:1 link:1 " .. TERMS },
    { "welcome", TERMS },
    { "decline", "ground:1 reason_len:4" },
    { "ping", BEAT },
    { "pong", BEAT },
    { "goodbye", "parting:1" },
    { "reset", "port:2 addresses:32b" },
    { "locate", "sequence:8" },
}, 0, {
    refusal = { refusal = { [0] = "no common version", "wrong node", "not listening", "wrong key", "no such connection" } },
    proposal = { link = { "shm", "verbs", "UDP" } },
    decline = { ground = { [0] = "this link", "no such worker", "too many peers", "no such worker yet" } },
    goodbye = { parting = {
        [0] = "closed", "aborted", "found dead", "found unreachable", "protocol error", "key dropped",
    } },
})
local CONTROL = layout("control.", [[
    magic:4b lowest_version:1 highest_version:1 from_initiator:1 by_key:1 local:1
    connection:8x sender:8x receiver:8x kind:1
]], { kind = CONTROL_NAMES })
local NONCE = layout("control.", "nonce:16b")
local AFTER_EXCHANGE = layout("control.", "port:2 addresses:32b name_len:4")
local credential = field("control.credential", ProtoField.string)
local exchange = field("control.exchange", ProtoField.bytes)
local node_name = field("control.name", ProtoField.string)
local reason = field("control.reason", ProtoField.string)

local function end_of_control(tvb, at)
    if at + CONTROL.size <= tvb:len() and tvb:raw(at, 4) == "SPWC" then return tvb:reported_len() end
end

local function show_control(tree, tvb, at, limit)
    local start, header = show(CONTROL, tree, tvb, at, limit)
    local name = CONTROL_NAMES[header.kind]
    if not name then
        tree:add_proto_expert_info(unreadable)
        return "Control"
    end
    if name ~= "refusal" and start < tvb:len() then
        local nonce_at = start + 1 + tvb(start, 1):uint()
        show_bytes(credential, tree, tvb, start + 1, nonce_at)
        start = show(NONCE, tree, tvb, nonce_at, limit)
        limit = show_sealed(tree, tvb, start, limit)
        if not limit then return "Control " .. name .. ", encrypted" end
    end
    local rest, body = show(CONTROL_BODIES[header.kind], tree, tvb, start, limit)
    if body.exchange_len then
        show_bytes(exchange, tree, tvb, rest, rest + body.exchange_len)
        rest, body = show(AFTER_EXCHANGE, tree, tvb, rest + body.exchange_len, limit)
    end
    show_bytes(node_name, tree, tvb, rest, rest + (body.name_len or 0))
    show_bytes(reason, tree, tvb, rest, rest + (body.reason_len or 0))
    return "Control " .. name
end

---------------------------------------------------------------------------------------------------
-- Datagrams

-- The surest first.
local FAMILIES = {
    { ending = end_of_control, show = show_control },
    { ending = end_of_packet, show = show_packet },
    { ending = end_of_group_packet, show = show_group_packet },
}

local function show_burst(family, tvb, pinfo, root)
    local at, ending, count, first, has_resend = 0, family.ending(tvb, 0), 0, nil, false
    while ending do
        local tree = root:add(spinwire, span(tvb, at, ending))
        local summary, is_resend = family.show(tree, tvb, at, ending, pinfo.number)
        tree:append_text(", " .. summary)
        if is_resend then tree:add_proto_expert_info(resend) end
        count, first, has_resend = count + 1, first or summary, has_resend or is_resend
        at, ending = ending, family.ending(tvb, ending)
    end
    local more = count > 1 and string.format(", and %d more packets", count - 1) or ""
    pinfo.cols.protocol = "Spinwire"
    pinfo.cols.info = (has_resend and "[Resent] " or "") .. first .. more
end

local function recognise(tvb, pinfo, root)
    for _, family in ipairs(FAMILIES) do
        if family.ending(tvb, 0) then
            show_burst(family, tvb, pinfo, root)
            return true
        end
    end
    return false
end

function spinwire.dissector(tvb, pinfo, root)
    return recognise(tvb, pinfo, root) and tvb:len() or 0
end

local all = {}
for _, each in pairs(fields) do all[#all + 1] = each end
spinwire.fields = all
spinwire:register_heuristic("udp", recognise)
spinwire:register_heuristic("infiniband.payload", recognise)
DissectorTable.get("udp.port"):add_for_decode_as(spinwire)
