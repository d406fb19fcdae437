"""The thread pool as LLVM IR, and what it needs of each processor.

Each thread is dealt an even share of a kernel's chunks, so that the same rows stay in its cache from kernel to kernel.
It claims them by clearing bits in a cache line of its own, since a line takes up to half a microsecond to go to another
core and back. Then it takes what is left of the other shares, from their far ends. The caller does the same, so a
worker that is asleep or descheduled holds nothing up.

Threads and locks come from Python's portable C API, which needs no GIL for them.
"""

X86 = """
declare void @llvm.x86.sse2.pause()
declare i64 @llvm.readcyclecounter()
define internal i64 @now() {
  %ticks = call i64 @llvm.readcyclecounter()
  ret i64 %ticks
}
define internal void @pause() {
  call void @llvm.x86.sse2.pause()
  ret void
}
"""

X86_FLOAT_MODE = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal void @set_float_mode(i64 %mode) {
  %word = alloca i64
  store i64 %mode, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}
define internal i64 @flush_subnormals() {
  %word = alloca i64
  store i64 0, ptr %word
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %old = load i64, ptr %word
  %new = or i64 %old, 32832
  call void @set_float_mode(i64 %new)
  ret i64 %old
}
"""

AARCH64 = """
declare void @llvm.aarch64.hint(i32)
declare i64 @llvm.read_volatile_register.i64(metadata)
; LLVM turns its portable counter into 0 here, and user code may not read the cycle counter.
define internal i64 @now() {
  %ticks = call i64 @llvm.read_volatile_register.i64(metadata !{!"cntvct_el0"})
  ret i64 %ticks
}
define internal void @pause() {
  call void @llvm.aarch64.hint(i32 1)
  ret void
}
"""

AARCH64_FLOAT_MODE = """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define internal void @set_float_mode(i64 %mode) {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
define internal i64 @flush_subnormals() {
  %old = call i64 @llvm.aarch64.get.fpcr()
  %new = or i64 %old, 16777216
  call void @set_float_mode(i64 %new)
  ret i64 %old
}
"""

POOL = """
declare i64 @llvm.ctlz.i64(i64, i1)
declare i64 @llvm.cttz.i64(i64, i1)
declare i64 @llvm.umin.i64(i64, i64)
; A bit for each chunk that is still open, the command, its table, and the number of all its chunks.
%share = type {{i64, ptr, ptr, i64, [12 x i64]}}
@shares = global [64 x %share] zeroinitializer, align 128
@unfinished = global i64 0, align 128
@busy = global i64 0, align 128
@threads = global i64 1, align 128
@locks = global [64 x ptr] zeroinitializer
@sleeping = global [64 x i64] zeroinitializer, align 128

define internal void @run_chunk(ptr %share, i64 %chunk, i64 %me) {{
  %command.at = getelementptr %share, ptr %share, i64 0, i32 1
  %table.at = getelementptr %share, ptr %share, i64 0, i32 2
  %chunks.at = getelementptr %share, ptr %share, i64 0, i32 3
  %command = load ptr, ptr %command.at
  %table = load ptr, ptr %table.at
  %chunks = load i64, ptr %chunks.at
  %units.at = getelementptr i64, ptr %command, i64 2
  %units = load i64, ptr %units.at
  %first = mul i64 %chunk, %units
  %last = add i64 %first, %units
  %begin = udiv i64 %first, %chunks
  %end = udiv i64 %last, %chunks
  call void @invoke(ptr %table, ptr %command, i64 %begin, i64 %end, i64 %me)
  ret void
}}

define internal void @empty_share(i64 %owner, i64 %me) {{
entry:
  %share = getelementptr %share, ptr @shares, i64 %owner
  %mine = icmp eq i64 %owner, %me
  br label %look
look:
  %count = phi i64 [0, %entry], [%count, %claim], [%counted, %work]
  %open = load atomic i64, ptr %share monotonic, align 8
  %none = icmp eq i64 %open, 0
  br i1 %none, label %empty, label %claim
claim:
  %lowest = call i64 @llvm.cttz.i64(i64 %open, i1 true)
  %above = call i64 @llvm.ctlz.i64(i64 %open, i1 true)
  %highest = sub i64 63, %above
  %chunk = select i1 %mine, i64 %lowest, i64 %highest
  %bit = shl i64 1, %chunk
  %others = xor i64 %bit, -1
  %before = atomicrmw and ptr %share, i64 %others acq_rel
  %won = and i64 %before, %bit
  %lost = icmp eq i64 %won, 0
  br i1 %lost, label %look, label %work
work:
  call void @run_chunk(ptr %share, i64 %chunk, i64 %me)
  %counted = add i64 %count, 1
  br label %look
empty:
  %idle = icmp eq i64 %count, 0
  br i1 %idle, label %done, label %report
report:
  atomicrmw sub ptr @unfinished, i64 %count release
  br label %done
done:
  ret void
}}

define internal void @claim_chunks(i64 %me, i64 %threads) {{
entry:
  call void @empty_share(i64 %me, i64 %me)
  br label %next
next:
  %i = phi i64 [1, %entry], [%j, %help]
  %more = icmp ult i64 %i, %threads
  br i1 %more, label %help, label %done
help:
  %turned = add i64 %me, %i
  %owner = urem i64 %turned, %threads
  call void @empty_share(i64 %owner, i64 %me)
  %j = add i64 %i, 1
  br label %next
done:
  ret void
}}

define void @worker(i64 %me) {{
entry:
  call i64 @flush_subnormals()
  %share = getelementptr %share, ptr @shares, i64 %me
  %flag = getelementptr i64, ptr @sleeping, i64 %me
  %lock.at = getelementptr ptr, ptr @locks, i64 %me
  %lock = load ptr, ptr %lock.at
  br label %spin
spin:
  %spins = phi i64 [0, %entry], [0, %work], [0, %sleep], [%more, %idle]
  %open = load atomic i64, ptr %share monotonic, align 8
  %none = icmp eq i64 %open, 0
  br i1 %none, label %idle, label %work
work:
  %threads = load atomic i64, ptr @threads monotonic, align 8
  call void @claim_chunks(i64 %me, i64 %threads)
  br label %spin
idle:
  call void @pause()
  %more = add i64 %spins, 1
  %tired = icmp ugt i64 %more, {spins}
  br i1 %tired, label %sleep, label %spin
sleep:
  store atomic i64 1, ptr %flag seq_cst, align 8
  call i32 {acquire}(ptr %lock, i64 -1, i32 0)
  br label %spin
}}

define internal void @share_out(ptr %table, ptr %command, i64 %chunks) {{
entry:
  store atomic i64 %chunks, ptr @unfinished monotonic, align 8
  %wanted = load atomic i64, ptr @threads monotonic, align 8
  %threads = call i64 @llvm.umin.i64(i64 %wanted, i64 %chunks)
  br label %next
next:
  %i = phi i64 [0, %entry], [%j, %deal], [%j, %wake]
  %first = phi i64 [0, %entry], [%stop, %deal], [%stop, %wake]
  %j = add i64 %i, 1
  %exists = icmp ult i64 %i, %threads
  br i1 %exists, label %deal, label %help
deal:
  %share = getelementptr %share, ptr @shares, i64 %i
  %command.at = getelementptr %share, ptr %share, i64 0, i32 1
  %table.at = getelementptr %share, ptr %share, i64 0, i32 2
  %chunks.at = getelementptr %share, ptr %share, i64 0, i32 3
  store ptr %command, ptr %command.at
  store ptr %table, ptr %table.at
  store i64 %chunks, ptr %chunks.at
  %scaled = mul i64 %j, %chunks
  %stop = udiv i64 %scaled, %threads
  %spare = sub i64 64, %stop
  %below = lshr i64 -1, %spare
  %from = shl i64 -1, %first
  %bits = and i64 %below, %from
  store atomic i64 %bits, ptr %share release, align 8
  %flag = getelementptr i64, ptr @sleeping, i64 %i
  %state = load atomic i64, ptr %flag acquire, align 8
  %awake = icmp eq i64 %state, 0
  br i1 %awake, label %next, label %wake
wake:
  store atomic i64 0, ptr %flag seq_cst, align 8
  %lock.at = getelementptr ptr, ptr @locks, i64 %i
  %lock = load ptr, ptr %lock.at
  call void {release}(ptr %lock)
  br label %next
help:
  call void @claim_chunks(i64 0, i64 %threads)
  br label %wait
wait:
  %spins = phi i64 [0, %help], [%more, %idle], [%more, %nap]
  %left = load atomic i64, ptr @unfinished acquire, align 8
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %done, label %idle
idle:
  call void @pause()
  %more = add i64 %spins, 1
  %tired = icmp ugt i64 %more, {spins}
  br i1 %tired, label %nap, label %wait
nap:
  ; Nobody releases lock 0, so this sleeps and lets a descheduled worker finish.
  %never = load ptr, ptr @locks
  call i32 {acquire}(ptr %never, i64 20, i32 0)
  br label %wait
done:
  ret void
}}
"""
