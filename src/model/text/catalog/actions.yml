# Sentences about actions, as `key: [English, Chinese]`.
submission.unfinished: ["this form was already submitted, and its result is not known yet; reload the page to check it", "该表单已经提交过，结果尚未确定；请刷新页面查看"]
reason.blank: ["`reason` has only spaces; write a reason", "原因不能只有空格，请填写具体原因"]
job.invalid_counted: ["`counted` is not a value that a dry run returned; repeat the dry run", "`counted` 不是试运行返回的值，请重新试运行"]
job.too_scattered: ["the filter matches too many letters to confirm at once; narrow it, for example by `group` or `until`", "匹配的死信过多，无法一次确认；请缩小筛选范围，例如指定消费组或截止时间"]
job.nothing_left: ["nothing was changed: no letter is left to {action}, because someone else or automatic recovery has processed it", "未做任何更改：死信已被其他人或自动重发处理，没有可{action}的死信"]
audit.job_skipped: ["{n} more had changed since the count", "另有 {n} 条在计数后状态已变化"]
audit.job_empty: ["nothing was changed", "未做任何更改"]
