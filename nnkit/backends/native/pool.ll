; The thread pool: the only code that is written for the machine by hand.
;
; The caller walks the steps, and deals each step's chunks of tasks out as one share for each thread. A thread
; works through its own share from the front, and then takes from the back of the others'. So it meets the
; same part of the data layer after layer, and no step ever waits for a thread that took nothing.

%Line = type [16 x i64]  ; two cache lines, which threads do not share by accident
%Step = type { ptr, i64, i64, i64 }  ; the kernel, where its arguments start, its tasks, the tasks in a chunk
%Job = type { ptr, ptr, ptr, i64, i64, ptr, i64, i64 }
; kernel, arguments, addresses, tasks, chunk, scratch, bytes of scratch for a thread, the number of the job

; The pool's lines: 0 is the job, 1 whether a caller holds the pool, 2 the chunks done, and from 3 the shares.
; A share is its next chunk in the low half of a word, and its end in the high half.

define internal void @work(ptr %pool, i64 %threads, i64 %me) nounwind {
start:
  br label %next_share
next_share:
  %tried = phi i64 [0, %start], [%tried.1, %empty]
  %before = phi i64 [0, %start], [%done, %empty]
  %turn = add i64 %me, %tried
  %whose = urem i64 %turn, %threads
  %line = add i64 %whose, 3
  %share = getelementptr %Line, ptr %pool, i64 %line
  %own = icmp eq i64 %tried, 0
  br label %look
look:
  %done = phi i64 [%before, %next_share], [%done, %take], [%done.1, %run]
  %word = load atomic i64, ptr %share monotonic, align 8
  %front = and i64 %word, 4294967295
  %end = lshr i64 %word, 32
  %some = icmp ult i64 %front, %end
  br i1 %some, label %take, label %empty
take:
  %change = select i1 %own, i64 1, i64 -4294967296
  %rest = add i64 %word, %change
  %swap = cmpxchg ptr %share, i64 %word, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:  ; the job cannot end before this chunk is counted, so it is safe to read now
  %job = load %Job, ptr %pool
  %kernel = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %addresses = extractvalue %Job %job, 2
  %tasks = extractvalue %Job %job, 3
  %chunk = extractvalue %Job %job, 4
  %scratch = extractvalue %Job %job, 5
  %bytes = extractvalue %Job %job, 6
  %back = sub i64 %end, 1
  %number = select i1 %own, i64 %front, i64 %back
  %first = mul i64 %number, %chunk
  %past = add i64 %first, %chunk
  %last = call i64 @llvm.umin.i64(i64 %past, i64 %tasks)
  %offset = mul i64 %me, %bytes
  %mine = getelementptr i8, ptr %scratch, i64 %offset
  call void %kernel(ptr %arguments, ptr %addresses, i64 %first, i64 %last, ptr %mine)
  %done.1 = add i64 %done, 1
  br label %look
empty:
  %tried.1 = add i64 %tried, 1
  %more = icmp ult i64 %tried.1, %threads
  br i1 %more, label %next_share, label %count
count:
  %any = icmp ne i64 %done, 0
  br i1 %any, label %report, label %leave
report:
  %finished = getelementptr %Line, ptr %pool, i64 2
  %old = atomicrmw add ptr %finished, i64 %done release
  br label %leave
leave:
  ret void
}

; Spin at first. Then offer the core each time, in case another thread is waiting for it.
define internal void @relax(i64 %waited) nounwind {
  %long = icmp ugt i64 %waited, $SPINS
  br i1 %long, label %offer, label %spin
spin:
  $PAUSE
  ret void
offer:
  %ignored = call i32 @$YIELD()
  ret void
}

; A helper's life between two sleeps. It returns once the pool has been free for a while.
define void @serve(ptr %pool, i64 %threads, i64 %me) nounwind {
start:
  %job.number = getelementptr %Job, ptr %pool, i64 0, i32 7
  %held = getelementptr %Line, ptr %pool, i64 1
  br label %look
look:
  %seen = phi i64 [-1, %start], [%number, %help], [%seen, %wait]
  %waited = phi i64 [0, %start], [0, %help], [%waited.1, %wait]
  %number = load atomic i64, ptr %job.number acquire, align 8
  %new = icmp ne i64 %number, %seen
  br i1 %new, label %help, label %wait
help:
  call void @work(ptr %pool, i64 %threads, i64 %me)
  br label %look
wait:
  call void @relax(i64 %waited)
  %waited.1 = add i64 %waited, 1
  %holder = load atomic i64, ptr %held monotonic, align 8
  %needed = icmp ne i64 %holder, 0
  %early = icmp ult i64 %waited, $PATIENCE
  %stay = or i1 %needed, %early
  br i1 %stay, label %look, label %sleep
sleep:
  ret void
}

define internal void @together(ptr %pool, i64 %threads, i64 %chunks, i64 %number) nounwind {
start:
  %finished = getelementptr %Line, ptr %pool, i64 2
  store atomic i64 0, ptr %finished monotonic, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %start], [%thread.1, %deal]
  %front = phi i64 [0, %start], [%end, %deal]
  %thread.1 = add i64 %thread, 1
  %scaled = mul i64 %chunks, %thread.1
  %end = udiv i64 %scaled, %threads
  %high = shl i64 %end, 32
  %word = or i64 %high, %front
  %line = add i64 %thread, 3
  %share = getelementptr %Line, ptr %pool, i64 %line
  store atomic i64 %word, ptr %share release, align 8
  %more = icmp ult i64 %thread.1, %threads
  br i1 %more, label %deal, label %announce
announce:
  %job.number = getelementptr %Job, ptr %pool, i64 0, i32 7
  store atomic i64 %number, ptr %job.number release, align 8
  call void @work(ptr %pool, i64 %threads, i64 0)
  br label %look
look:
  %waited = phi i64 [0, %announce], [%waited.1, %wait]
  %done = load atomic i64, ptr %finished acquire, align 8
  %all = icmp eq i64 %done, %chunks
  br i1 %all, label %leave, label %wait
wait:
  call void @relax(i64 %waited)
  %waited.1 = add i64 %waited, 1
  br label %look
leave:
  ret void
}

; Runs a plan: the number of steps, the bytes of scratch for a thread, the steps, and their arguments.
; A caller that finds the pool taken works alone. `ticks`, unless null, gets the clock after each step.
define void @run(ptr %pool, i64 %threads, ptr %plan, ptr %addresses, ptr %scratch, ptr %ticks) nounwind {
start:
  %held = getelementptr %Line, ptr %pool, i64 1
  %swap = cmpxchg ptr %held, i64 0, i64 1 acquire monotonic
  %ours = extractvalue { i64, i1 } %swap, 1
  %head = load { i64, i64 }, ptr %plan
  %count = extractvalue { i64, i64 } %head, 0
  %bytes = extractvalue { i64, i64 } %head, 1
  %steps = getelementptr i64, ptr %plan, i64 2
  %timed = icmp ne ptr %ticks, null
  br label %next
next:
  %index = phi i64 [0, %start], [%index.1, %alone], [%index.1, %shared]
  br i1 %timed, label %clock, label %test
clock:
  %now = call i64 @llvm.readcyclecounter()
  %tick = getelementptr i64, ptr %ticks, i64 %index
  store i64 %now, ptr %tick
  br label %test
test:
  %more = icmp ult i64 %index, %count
  br i1 %more, label %choose, label %end
choose:
  %index.1 = add i64 %index, 1
  %place = getelementptr %Step, ptr %steps, i64 %index
  %step = load %Step, ptr %place
  %kernel = extractvalue %Step %step, 0
  %offset = extractvalue %Step %step, 1
  %tasks = extractvalue %Step %step, 2
  %chunk = extractvalue %Step %step, 3
  %arguments = getelementptr i64, ptr %plan, i64 %offset
  %large = icmp ugt i64 %tasks, %chunk
  %split = and i1 %large, %ours
  br i1 %split, label %shared, label %alone
alone:
  call void %kernel(ptr %arguments, ptr %addresses, i64 0, i64 %tasks, ptr %scratch)
  br label %next
shared:
  %old = load %Job, ptr %pool
  %job.0 = insertvalue %Job %old, ptr %kernel, 0
  %job.1 = insertvalue %Job %job.0, ptr %arguments, 1
  %job.2 = insertvalue %Job %job.1, ptr %addresses, 2
  %job.3 = insertvalue %Job %job.2, i64 %tasks, 3
  %job.4 = insertvalue %Job %job.3, i64 %chunk, 4
  %job.5 = insertvalue %Job %job.4, ptr %scratch, 5
  %job.6 = insertvalue %Job %job.5, i64 %bytes, 6
  store %Job %job.6, ptr %pool
  %previous = extractvalue %Job %old, 7
  %number = add i64 %previous, 1
  %below = sub i64 %tasks, 1
  %whole = udiv i64 %below, %chunk
  %chunks = add i64 %whole, 1
  call void @together(ptr %pool, i64 %threads, i64 %chunks, i64 %number)
  br label %next
end:
  br i1 %ours, label %release, label %leave
release:
  store atomic i64 0, ptr %held release, align 8
  br label %leave
leave:
  ret void
}

declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.readcyclecounter()
declare i32 @$YIELD()
$PAUSE_DECLARED
