"""The thread pool as LLVM IR, and what it needs of each processor.

Threads claim chunks by clearing bits of one word, each starting from its own share so that data stays in its cache.
The caller claims chunks too, so a worker that is asleep or descheduled holds nothing up. Threads and locks come from
Python's portable C API, which needs no GIL for them.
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
declare i64 @llvm.fshr.i64(i64, i64, i64)
declare i64 @llvm.cttz.i64(i64, i1)
@unclaimed = global i64 0, align 128
@job = global ptr null
@job_table = global ptr null
@job_chunks = global i64 0
@unfinished = global i64 0, align 128
@busy = global i64 0, align 128
@threads = global i64 1, align 128
@locks = global [64 x ptr] zeroinitializer
@sleeping = global [64 x i64] zeroinitializer, align 128

define internal void @claim_chunks(i64 %me) {{
entry:
  br label %look
look:
  %open = load atomic i64, ptr @unclaimed acquire, align 8
  %none = icmp eq i64 %open, 0
  br i1 %none, label %done, label %claim
claim:
  %about = load atomic i64, ptr @job_chunks monotonic, align 8
  %threads = load atomic i64, ptr @threads monotonic, align 8
  %scaled = mul i64 %me, %about
  %home = udiv i64 %scaled, %threads
  %turned = call i64 @llvm.fshr.i64(i64 %open, i64 %open, i64 %home)
  %distance = call i64 @llvm.cttz.i64(i64 %turned, i1 true)
  %sum = add i64 %home, %distance
  %chunk = and i64 %sum, 63
  %bit = shl i64 1, %chunk
  %others = xor i64 %bit, -1
  %before = atomicrmw and ptr @unclaimed, i64 %others acq_rel
  %won = and i64 %before, %bit
  %lost = icmp eq i64 %won, 0
  br i1 %lost, label %look, label %work
work:
  %command = load ptr, ptr @job
  %table = load ptr, ptr @job_table
  %chunks = load i64, ptr @job_chunks
  %units.at = getelementptr i64, ptr %command, i64 2
  %units = load i64, ptr %units.at
  %first = mul i64 %chunk, %units
  %last = add i64 %first, %units
  %begin = udiv i64 %first, %chunks
  %end = udiv i64 %last, %chunks
  call void @invoke(ptr %table, ptr %command, i64 %begin, i64 %end, i64 %me)
  atomicrmw sub ptr @unfinished, i64 1 release
  br label %look
done:
  ret void
}}

define void @worker(i64 %me) {{
entry:
  call i64 @flush_subnormals()
  %flag = getelementptr i64, ptr @sleeping, i64 %me
  %lock.at = getelementptr ptr, ptr @locks, i64 %me
  %lock = load ptr, ptr %lock.at
  br label %spin
spin:
  %spins = phi i64 [0, %entry], [0, %work], [0, %sleep], [%more, %idle]
  %open = load atomic i64, ptr @unclaimed monotonic, align 8
  %none = icmp eq i64 %open, 0
  %threads = load atomic i64, ptr @threads monotonic, align 8
  %unwanted = icmp uge i64 %me, %threads
  %rest = or i1 %none, %unwanted
  br i1 %rest, label %idle, label %work
work:
  call void @claim_chunks(i64 %me)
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
  store ptr %command, ptr @job
  store ptr %table, ptr @job_table
  store atomic i64 %chunks, ptr @job_chunks monotonic, align 8
  store atomic i64 %chunks, ptr @unfinished monotonic, align 8
  %spare = sub i64 64, %chunks
  %all = lshr i64 -1, %spare
  store atomic i64 %all, ptr @unclaimed release, align 8
  %threads = load i64, ptr @threads
  br label %next
next:
  %i = phi i64 [1, %entry], [%j, %look], [%j, %wake]
  %j = add i64 %i, 1
  %exists = icmp ult i64 %i, %threads
  %needed = icmp ult i64 %i, %chunks
  %both = and i1 %exists, %needed
  br i1 %both, label %look, label %help
look:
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
  call void @claim_chunks(i64 0)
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
